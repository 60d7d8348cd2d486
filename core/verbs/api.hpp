// The functions of libibverbs and librdmacm that we call.
//
// Posting, polling and arming are inline in <infiniband/verbs.h> and go through ibv_context::ops.
// Queue pairs are made on a context of our own, never with rdma_create_qp: see device.hpp.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "core/status/reason.hpp"
#include "core/verbs/interfaces.hpp"
#include "core/verbs/pinning.hpp"

namespace rs::verbs {

#define RS_VERBS_FUNCTIONS(X)   \
    X(ibv_open_device)          \
    X(ibv_close_device)         \
    X(ibv_query_device)         \
    X(ibv_get_async_event)      \
    X(ibv_ack_async_event)      \
    X(ibv_alloc_pd)             \
    X(ibv_dealloc_pd)           \
    X(ibv_dereg_mr)             \
    X(ibv_create_comp_channel)  \
    X(ibv_destroy_comp_channel) \
    X(ibv_create_cq)            \
    X(ibv_destroy_cq)           \
    X(ibv_get_cq_event)         \
    X(ibv_ack_cq_events)        \
    X(ibv_create_qp)            \
    X(ibv_modify_qp)            \
    X(ibv_destroy_qp)           \
    X(ibv_create_ah)            \
    X(ibv_query_gid)            \
    X(ibv_fork_init)            \
    X(ibv_destroy_ah)

#define RS_CM_FUNCTIONS(X)        \
    X(rdma_create_event_channel)  \
    X(rdma_destroy_event_channel) \
    X(rdma_get_cm_event)          \
    X(rdma_ack_cm_event)          \
    X(rdma_create_id)             \
    X(rdma_destroy_id)            \
    X(rdma_set_option)            \
    X(rdma_bind_addr)             \
    X(rdma_listen)                \
    X(rdma_resolve_addr)          \
    X(rdma_resolve_route)         \
    X(rdma_init_qp_attr)          \
    X(rdma_connect)               \
    X(rdma_establish)             \
    X(rdma_notify)                \
    X(rdma_accept)                \
    X(rdma_reject)                \
    X(rdma_disconnect)

struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define RS_API_MEMBER(name) decltype(&::name) name;
    RS_VERBS_FUNCTIONS(RS_API_MEMBER)
    RS_CM_FUNCTIONS(RS_API_MEMBER)
#undef RS_API_MEMBER
    // ibv_reg_mr and ibv_query_port, whose names are macros.
    ibv_mr* (*reg_mr)(ibv_pd* pd, void* address, size_t length, int access);
    int (*query_port)(ibv_context* context, uint8_t port, ibv_port_attr* attributes);
    // Null before rdma-core 32 and 35.
    decltype(&::_ibv_query_gid_ex) query_gid_ex;
    decltype(&::ibv_is_fork_initialized) is_fork_initialized;
    // What the host itself says.
    Pinning (*pinning)() = read_pinning;
    decltype(&read_roce_room) roce_room = read_roce_room;
    decltype(&connect_tcp_socket) connect_tcp = connect_tcp_socket;
};

// Valid while a CmId is open or a Device exists.
const Api& api();

// Reason::none if RDMA is worth trying, else no_rdma_device or no_rdma_library. Loads nothing.
status::Reason availability();

// The reason to give for a -errno from this layer. Pinning reports -ENOBUFS.
status::Reason reason_for(int error);

// For tests: use `replacement`, which must outlive every use, in place of rdma-core and sysfs.
void replace_api(const Api* replacement);

}  // namespace rs::verbs
