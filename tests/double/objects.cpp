// Devices, protection domains, memory regions and address handles.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/double/calls.hpp"
#include "tests/double/world.hpp"

namespace rs::test_double::ibv {

ibv_context* open_device(ibv_device* device) {
    const Call call("ibv_open_device");
    auto& card = *static_cast<Card*>(device);
    if (!call.may_allocate(&card)) return nullptr;
    const int fd = open_doorbell();
    if (fd < 0) return fail_null(-fd);
    Context& context = world().contexts.make();
    context.device = &card;
    context.cmd_fd = -1;
    context.async_fd = fd;
    context.num_comp_vectors = 4;
    set_queue_operations(context.ops);
    return &context;
}

int close_device(ibv_context* context) {
    const Call call("ibv_close_device");
    World& w = world();
    const Context* found = call.live(w.contexts, context);
    const auto uses = [context](const auto& object) { return object.context == context; };
    if (found == nullptr || !call.require(!w.pds.find_if(uses) && !w.cqs.find_if(uses) &&
                                              !w.comp_channels.find_if(uses),
                                          "it still has objects")) {
        return fail(EBUSY);
    }
    close_doorbell(context->async_fd);
    w.contexts.destroy(found);
    return 0;
}

int query_device(ibv_context* context, ibv_device_attr* attributes) {
    const Call call("ibv_query_device");
    if (call.live(world().contexts, context) == nullptr) return errno;
    const Card& card = card_of(context);
    if (!call.may_allocate(&card)) return errno;
    *attributes = {};
    attributes->vendor_id = card.is(Link::iwarp) ? 0 : 0x02c9;
    attributes->node_guid = htobe64(card.lid);
    attributes->max_mr_size = std::numeric_limits<std::uint64_t>::max();
    attributes->max_qp = attributes->max_cq = attributes->max_mr = attributes->max_pd = 1 << 16;
    attributes->max_ah = card.is(Link::iwarp) ? 0 : 1 << 16;
    attributes->max_qp_wr = card.spec.max_queue_depth;
    attributes->max_cqe = card.spec.max_cq_depth;
    attributes->max_sge = max_sge;
    attributes->max_qp_rd_atom = attributes->max_qp_init_rd_atom = 1;
    attributes->phys_port_cnt = 1;
    return 0;
}

int query_port(ibv_context* context, std::uint8_t port, ibv_port_attr* attributes) {
    const Call call("ibv_query_port");
    if (call.live(world().contexts, context) == nullptr) return errno;
    const Card& card = card_of(context);
    if (!call.require(port == 1, "no such port")) return EINVAL;
    if (!call.may_allocate(&card)) return errno;
    const bool infiniband = card.is(Link::infiniband);
    attributes->state = card.plugged ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
    attributes->max_mtu = IBV_MTU_4096;
    attributes->active_mtu = card.spec.mtu;
    attributes->gid_tbl_len = static_cast<int>(card.gids.size());
    attributes->max_msg_sz = 1U << 30;
    attributes->lid = infiniband ? card.lid : 0;
    attributes->link_layer = infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
    return 0;
}

int query_gid_ex(ibv_context* context, std::uint32_t port, std::uint32_t index,
                 ibv_gid_entry* entry, std::uint32_t /*flags*/, std::size_t /*entry_size*/) {
    const Call call("ibv_query_gid_ex");
    if (call.live(world().contexts, context) == nullptr) return errno;
    const std::vector<ibv_gid_entry>& gids = card_of(context).gids;
    if (port != 1 || index >= gids.size()) return EINVAL;
    if (gids[index].port_num == 0) return ENODATA;
    *entry = gids[index];
    return 0;
}

int query_gid(ibv_context* context, std::uint8_t port, int index, ibv_gid* gid) {
    ibv_gid_entry entry{};
    const int error = query_gid_ex(context, port, index, &entry, 0, sizeof entry);
    *gid = entry.gid;
    return error == 0 || error == ENODATA ? 0 : -1;
}

int fork_init() {
    const Call call("ibv_fork_init");
    world().needs_fork_init = false;
    return 0;
}

int get_async_event(ibv_context* context, ibv_async_event* event) {
    await_doorbell(context->async_fd);
    const Call call("ibv_get_async_event");
    Context* found = call.live(world().contexts, context);
    if (found == nullptr) return -1;
    if (found->events.empty()) return fail(EAGAIN);
    silence(context->async_fd);
    *event = found->events.front();
    found->events.pop_front();
    return 0;
}

// The double raises only device events, which hold no object back.
void ack_async_event(ibv_async_event* /*event*/) {}

ibv_pd* alloc_pd(ibv_context* context) {
    const Call call("ibv_alloc_pd");
    if (call.live(world().contexts, context) == nullptr) return nullptr;
    if (!call.may_allocate(&card_of(context))) return nullptr;
    Pd& pd = world().pds.make();
    pd.context = context;
    return &pd;
}

int dealloc_pd(ibv_pd* pd) {
    const Call call("ibv_dealloc_pd");
    World& w = world();
    const Pd* found = call.live(w.pds, pd);
    if (found == nullptr) return errno;
    const auto uses = [pd](const auto& object) { return object.pd == pd; };
    if (!call.require(!w.mrs.find_if(uses) && !w.ahs.find_if(uses) && !w.qps.find_if(uses),
                      "it still has objects")) {
        return EBUSY;
    }
    w.pds.destroy(found);
    return 0;
}

ibv_mr* reg_mr(ibv_pd* pd, void* address, std::size_t length, int access) {
    const Call call("ibv_reg_mr");
    World& w = world();
    if (call.live(w.pds, pd) == nullptr) return nullptr;
    if (!call.require(
            (access & IBV_ACCESS_REMOTE_WRITE) == 0 || (access & IBV_ACCESS_LOCAL_WRITE) != 0,
            "remote write needs local write") ||
        length == 0) {
        return fail_null(EINVAL);
    }
    const auto page = static_cast<std::size_t>(getpagesize());
    const std::size_t lead = reinterpret_cast<std::uintptr_t>(address) % page;
    const std::size_t spanned = (lead + length + page - 1) / page * page;
    if (msync(static_cast<char*>(address) - lead, spanned, MS_ASYNC) != 0) return fail_null(EFAULT);
    if (!call.may_allocate(&card_of(pd->context))) return nullptr;
    const std::size_t pinned = w.pin(spanned);
    if (pinned == 0) return nullptr;

    Mr& mr = w.mrs.make();
    mr.context = pd->context;
    mr.pd = pd;
    mr.addr = address;
    mr.length = length;
    mr.lkey = w.next_number++;
    mr.rkey = w.next_number++;
    mr.access = static_cast<unsigned>(access);
    mr.pinned = pinned;
    return &mr;
}

int dereg_mr(ibv_mr* mr) {
    const Call call("ibv_dereg_mr");
    const Mr* found = call.live(world().mrs, mr);
    if (found == nullptr) return errno;
    world().pinned -= found->pinned;
    world().mrs.destroy(found);
    return 0;
}

ibv_ah* create_ah(ibv_pd* pd, ibv_ah_attr* attributes) {
    const Call call("ibv_create_ah");
    if (call.live(world().pds, pd) == nullptr) return nullptr;
    const Card& card = card_of(pd->context);
    const bool global = attributes->is_global != 0;
    if (!call.require(attributes->port_num == 1, "no such port") ||
        !call.require(card.is(Link::infiniband) ? attributes->dlid != 0 : global,
                      "InfiniBand needs a LID, and RoCE a GRH") ||
        !call.require(!global || (card.routes_from(attributes->grh.sgid_index) &&
                                  attributes->grh.hop_limit != 0),
                      "a bad GID index or hop limit")) {
        return fail_null(EINVAL);
    }
    if (!call.may_allocate(&card)) return nullptr;
    Ah& ah = world().ahs.make();
    ah.context = pd->context;
    ah.pd = pd;
    ah.attributes = *attributes;
    if (!global) ++world().counts.lid_routed_handles;
    return &ah;
}

int destroy_ah(ibv_ah* ah) {
    const Call call("ibv_destroy_ah");
    World& w = world();
    const Ah* found = call.live(w.ahs, ah);
    if (found == nullptr) return errno;
    const auto uses = [ah](const Qp& qp) {
        return std::any_of(qp.handles_in_use.begin(), qp.handles_in_use.end(),
                           [ah](const auto& entry) { return entry.second == ah; });
    };
    if (!call.require(w.qps.find_if(uses) == nullptr, "a send that uses it has not been polled")) {
        return EBUSY;
    }
    w.ahs.destroy(found);
    return 0;
}

}  // namespace rs::test_double::ibv
