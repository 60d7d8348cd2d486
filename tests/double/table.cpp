#include "core/verbs/api.hpp"
#include "tests/double/calls.hpp"
#include "tests/double/world.hpp"

namespace rs::test_double {

void install(bool old) {
    static verbs::Api api{};
    api.ibv_open_device = ibv::open_device;
    api.ibv_close_device = ibv::close_device;
    api.ibv_query_device = ibv::query_device;
    api.ibv_get_async_event = ibv::get_async_event;
    api.ibv_ack_async_event = ibv::ack_async_event;
    api.ibv_alloc_pd = ibv::alloc_pd;
    api.ibv_dealloc_pd = ibv::dealloc_pd;
    api.ibv_dereg_mr = ibv::dereg_mr;
    api.ibv_create_comp_channel = ibv::create_comp_channel;
    api.ibv_destroy_comp_channel = ibv::destroy_comp_channel;
    api.ibv_create_cq = ibv::create_cq;
    api.ibv_destroy_cq = ibv::destroy_cq;
    api.ibv_get_cq_event = ibv::get_cq_event;
    api.ibv_ack_cq_events = ibv::ack_cq_events;
    api.ibv_create_qp = ibv::create_qp;
    api.ibv_modify_qp = ibv::modify_qp;
    api.ibv_destroy_qp = ibv::destroy_qp;
    api.ibv_create_ah = ibv::create_ah;
    api.ibv_query_gid = ibv::query_gid;
    api.ibv_fork_init = ibv::fork_init;
    api.query_gid_ex = old ? nullptr : ibv::query_gid_ex;
    api.is_fork_initialized = [] { return IBV_FORK_UNNEEDED; };
    if (old) api.is_fork_initialized = nullptr;
    api.pinning = [] {
        const Call call("pinning");
        return verbs::Pinning{world().pinned_limit, world().pinned};
    };
    api.roce_room = [](const base::Address& /*local*/, const base::Address& /*peer*/) {
        const Call call("roce_room");
        return world().route_knows ? world().largest_packet : SIZE_MAX;
    };
    api.connect_tcp = [](int /*socket*/, const base::Address& peer) {
        const Call call("connect_tcp");
        const auto listens = [&](const Id& id) {
            return id.state == Id::State::listening && id.port == peer.port();
        };
        return world().ids.find_if(listens) != nullptr ? 0 : -ECONNREFUSED;
    };
    api.rdma_notify = rdma::notify;
    api.ibv_destroy_ah = ibv::destroy_ah;
    api.rdma_create_event_channel = rdma::create_event_channel;
    api.rdma_destroy_event_channel = rdma::destroy_event_channel;
    api.rdma_get_cm_event = rdma::get_cm_event;
    api.rdma_ack_cm_event = rdma::ack_cm_event;
    api.rdma_create_id = rdma::create_id;
    api.rdma_destroy_id = rdma::destroy_id;
    api.rdma_set_option = rdma::set_option;
    api.rdma_bind_addr = rdma::bind_addr;
    api.rdma_listen = rdma::listen;
    api.rdma_resolve_addr = rdma::resolve_addr;
    api.rdma_resolve_route = rdma::resolve_route;
    api.rdma_init_qp_attr = rdma::init_qp_attr;
    api.rdma_connect = rdma::connect;
    api.rdma_establish = rdma::establish;
    api.rdma_accept = rdma::accept;
    api.rdma_reject = rdma::reject;
    api.rdma_disconnect = rdma::disconnect;
    api.reg_mr = ibv::reg_mr;
    api.query_port = ibv::query_port;
    verbs::replace_api(&api);
}

}  // namespace rs::test_double
