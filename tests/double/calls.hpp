// The double's entry points. Each stands for the rdma-core call of the same name.
#pragma once

#include <rdma/rdma_cma.h>

#include <cstddef>
#include <cstdint>

namespace rs::test_double {

// Fills core/verbs' function table with them, or with those that rdma-core 28 has.
void install(bool old);

namespace ibv {

ibv_context* open_device(ibv_device* device);
int close_device(ibv_context* context);
int query_device(ibv_context* context, ibv_device_attr* attributes);
int query_port(ibv_context* context, std::uint8_t port, ibv_port_attr* attributes);
int query_gid_ex(ibv_context* context, std::uint32_t port, std::uint32_t index,
                 ibv_gid_entry* entry, std::uint32_t flags, std::size_t entry_size);
int query_gid(ibv_context* context, std::uint8_t port, int index, ibv_gid* gid);
int fork_init();
int get_async_event(ibv_context* context, ibv_async_event* event);
void ack_async_event(ibv_async_event* event);

ibv_pd* alloc_pd(ibv_context* context);
int dealloc_pd(ibv_pd* pd);
ibv_mr* reg_mr(ibv_pd* pd, void* address, std::size_t length, int access);
int dereg_mr(ibv_mr* mr);
ibv_ah* create_ah(ibv_pd* pd, ibv_ah_attr* attributes);
int destroy_ah(ibv_ah* ah);
ibv_qp* create_qp(ibv_pd* pd, ibv_qp_init_attr* attributes);
int modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int mask);
int destroy_qp(ibv_qp* qp);

ibv_comp_channel* create_comp_channel(ibv_context* context);
int destroy_comp_channel(ibv_comp_channel* channel);
ibv_cq* create_cq(ibv_context* context, int depth, void* cq_context, ibv_comp_channel* channel,
                  int vector);
int destroy_cq(ibv_cq* cq);
int get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context);
void ack_cq_events(ibv_cq* cq, unsigned count);

}  // namespace ibv

namespace rdma {

rdma_event_channel* create_event_channel();
void destroy_event_channel(rdma_event_channel* channel);
int get_cm_event(rdma_event_channel* channel, rdma_cm_event** event);
int ack_cm_event(rdma_cm_event* event);
int create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context, rdma_port_space space);
int destroy_id(rdma_cm_id* id);

int set_option(rdma_cm_id* id, int level, int name, void* value, std::size_t length);
int bind_addr(rdma_cm_id* id, sockaddr* address);
int listen(rdma_cm_id* id, int backlog);
int resolve_addr(rdma_cm_id* id, sockaddr* source, sockaddr* destination, int timeout_ms);
int resolve_route(rdma_cm_id* id, int timeout_ms);

int init_qp_attr(rdma_cm_id* id, ibv_qp_attr* attributes, int* mask);
int establish(rdma_cm_id* id);
int notify(rdma_cm_id* id, ibv_event_type event);
int connect(rdma_cm_id* id, rdma_conn_param* parameters);
int accept(rdma_cm_id* id, rdma_conn_param* parameters);
int reject(rdma_cm_id* id, const void* data, std::uint8_t length);
int disconnect(rdma_cm_id* id);

}  // namespace rdma
}  // namespace rs::test_double
