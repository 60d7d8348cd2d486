// Posting work, and completion queues with their channels.
#include <algorithm>
#include <bit>
#include <cstring>
#include <thread>

#include "tests/double/calls.hpp"
#include "tests/double/world.hpp"

namespace rs::test_double {
namespace {

bool supports(const Qp& qp, ibv_wr_opcode opcode) {
    const bool iwarp = card_of(qp.context).is(Link::iwarp);
    switch (opcode) {
        case IBV_WR_SEND:
            return true;
        case IBV_WR_SEND_WITH_IMM:
            return !iwarp;
        case IBV_WR_RDMA_WRITE:
            return qp.qp_type == IBV_QPT_RC;
        case IBV_WR_RDMA_WRITE_WITH_IMM:
            return qp.qp_type == IBV_QPT_RC && !iwarp;
        default:
            return false;
    }
}

bool fits(const Call& call, const ibv_sge* pieces, int count, std::uint32_t limit) {
    return call.require(static_cast<std::uint32_t>(count) <= limit, "too many pieces") &&
           // Some cards read a length of 0 as 2 GiB.
           call.require(std::none_of(pieces, pieces + count,
                                     [](const ibv_sge& piece) { return piece.length == 0; }),
                        "a piece of length 0");
}

int post_one(const Call& call, Qp& qp, const ibv_send_wr& request) {
    if (!call.require(qp.state >= IBV_QPS_RTS, "the queue pair is not ready to send") ||
        !call.require(supports(qp, request.opcode), "the transport lacks this opcode") ||
        !fits(call, request.sg_list, request.num_sge, qp.capacity.max_send_sge)) {
        return EINVAL;
    }
    if (!call.require(qp.sends_posted - qp.sends_freed < qp.capacity.max_send_wr,
                      "the send queue is full")) {
        return ENOMEM;
    }
    Send send{request, {request.sg_list, request.sg_list + request.num_sge}, {}, 0};
    const bool is_inline = (request.send_flags & IBV_SEND_INLINE) != 0;
    for (const ibv_sge& piece : send.pieces) {
        const std::byte* data = is_inline ? reinterpret_cast<const std::byte*>(piece.addr)
                                          : translate(qp.pd, piece, 0, false);
        if (!call.require(data != nullptr, "the lkey does not cover the buffer")) return EINVAL;
        send.as_posted.insert(send.as_posted.end(), data, data + piece.length);
    }
    if (!call.require(!is_inline || send.as_posted.size() <= qp.capacity.max_inline_data,
                      "more inline data than the queue pair takes")) {
        return ENOMEM;
    }
    if (qp.qp_type == IBV_QPT_UD) {
        const Ah* ah = call.live(world().ahs, request.wr.ud.ah);
        if (ah == nullptr || !call.require(ah->pd == qp.pd, "the handle is from another domain") ||
            !call.require(send.as_posted.size() <= card_of(qp.context).mtu_bytes(),
                          "a datagram above the MTU")) {
            return EINVAL;
        }
        qp.handles_in_use[qp.sends_posted + 1] = ah;
    }
    send.sequence = ++qp.sends_posted;
    qp.sends.push_back(std::move(send));
    ++world().counts.work_requests;
    return 0;
}

int post_one(const Call& call, Qp& qp, const ibv_recv_wr& request) {
    if (!call.require(qp.state != IBV_QPS_RESET, "the queue pair is in reset") ||
        !fits(call, request.sg_list, request.num_sge, qp.capacity.max_recv_sge)) {
        return EINVAL;
    }
    if (!call.require(qp.receives_in_use < qp.capacity.max_recv_wr, "the receive queue is full")) {
        return ENOMEM;
    }
    ++qp.receives_in_use;
    qp.receives.push_back({request.wr_id, {request.sg_list, request.sg_list + request.num_sge}});
    return 0;
}

template <typename Request>
int post(const char* name, ibv_qp* qp, Request* request, Request** bad) {
    const Call call(name);
    Qp* found = call.live(world().qps, qp);
    wake_cards();
    for (; request != nullptr; request = request->next) {
        if (const int error = found != nullptr ? post_one(call, *found, *request) : EACCES) {
            *bad = request;
            return error;
        }
    }
    return 0;
}

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** bad) {
    return post("ibv_post_send", qp, request, bad);
}

int post_recv(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** bad) {
    return post("ibv_post_recv", qp, request, bad);
}

void free_queue_entry(const Completion& completion) {
    Qp* qp = find_qp(completion.wc.qp_num);
    if (qp == nullptr) return;
    if (!completion.is_send) {
        --qp->receives_in_use;
        return;
    }
    qp->sends_freed = completion.sequence;
    qp->handles_in_use.erase(qp->handles_in_use.begin(),
                             qp->handles_in_use.upper_bound(completion.sequence));
}

int poll_cq(ibv_cq* cq, int limit, ibv_wc* out) {
    const Call call("ibv_poll_cq");
    World& w = world();
    Cq* found = call.live(w.cqs, cq);
    if (found == nullptr || found->overrun) return -1;
    ++w.counts.polls;
    // A card works while the program polls, even when they share one core.
    if (!w.paused && w.qps.size() != 0) {
        Qp& qp = w.qps[w.below(w.qps.size())];
        for (std::size_t n = w.below(4); n != 0 && step(qp); --n) wake_cards();
    }
    int count = 0;
    for (; count < limit && !found->entries.empty(); ++count) {
        free_queue_entry(found->entries.front());
        out[count] = found->entries.front().wc;
        found->entries.pop_front();
    }
    return count;
}

int req_notify_cq(ibv_cq* cq, int solicited_only) {
    const Call call("ibv_req_notify_cq");
    Cq* found = call.live(world().cqs, cq);
    if (found == nullptr) return errno;
    if (!call.require(cq->channel != nullptr, "it has no channel")) return EINVAL;
    found->armed =
        std::max(found->armed, solicited_only != 0 ? Cq::Armed::solicited : Cq::Armed::any);
    return 0;
}

bool within_limit(const Call& call, const ibv_context* context, int depth) {
    return call.require(depth > 0 && depth <= card_of(context).spec.max_cq_depth,
                        "beyond the device's reported limits");
}

}  // namespace

void set_queue_operations(ibv_context_ops& operations) {
    operations.post_send = post_send;
    operations.post_recv = post_recv;
    operations.poll_cq = poll_cq;
    operations.req_notify_cq = req_notify_cq;
}

void publish(Cq& cq, const Completion& completion) {
    if (cq.entries.size() == static_cast<std::size_t>(cq.cqe)) {
        world().violate("a completion queue overran");
        cq.overrun = true;
        return;
    }
    cq.entries.push_back(completion);
    const bool solicited = completion.solicited || completion.wc.status != IBV_WC_SUCCESS;
    if (cq.armed == Cq::Armed::any || (cq.armed == Cq::Armed::solicited && solicited)) {
        cq.armed = Cq::Armed::no;
        static_cast<CompChannel*>(cq.channel)->events.push_back(&cq);
        ring(cq.channel->fd);
    }
}

namespace ibv {

ibv_comp_channel* create_comp_channel(ibv_context* context) {
    const Call call("ibv_create_comp_channel");
    if (call.live(world().contexts, context) == nullptr) return nullptr;
    if (!call.may_allocate(&card_of(context))) return nullptr;
    const int fd = open_doorbell();
    if (fd < 0) return fail_null(-fd);
    CompChannel& channel = world().comp_channels.make();
    channel.context = context;
    channel.fd = fd;
    return &channel;
}

int destroy_comp_channel(ibv_comp_channel* channel) {
    const Call call("ibv_destroy_comp_channel");
    World& w = world();
    const CompChannel* found = call.live(w.comp_channels, channel);
    if (found == nullptr) return errno;
    if (!call.require(!w.cqs.find_if([channel](const Cq& cq) { return cq.channel == channel; }),
                      "a completion queue still uses it")) {
        return EBUSY;
    }
    close_doorbell(channel->fd);
    w.comp_channels.destroy(found);
    return 0;
}

ibv_cq* create_cq(ibv_context* context, int depth, void* cq_context, ibv_comp_channel* channel,
                  int vector) {
    const Call call("ibv_create_cq");
    World& w = world();
    if (call.live(w.contexts, context) == nullptr) return nullptr;
    if (channel != nullptr && call.live(w.comp_channels, channel) == nullptr) return nullptr;
    if (!within_limit(call, context, depth) ||
        !call.require(vector < context->num_comp_vectors, "no such vector") ||
        !call.require(channel == nullptr || channel->context == context,
                      "the channel belongs to another context")) {
        return fail_null(EINVAL);
    }
    if (!call.may_allocate(&card_of(context))) return nullptr;
    const std::size_t pinned = w.pin(std::bit_ceil(depth + 1U) * std::size_t{64});
    if (pinned == 0) return nullptr;
    w.counts.vectors |= 1U << vector;
    Cq& cq = w.cqs.make();
    cq.pinned = pinned;
    cq.context = context;
    cq.channel = channel;
    cq.cq_context = cq_context;
    cq.cqe = depth;
    return &cq;
}

int destroy_cq(ibv_cq* cq) {
    // The real call waits for another thread to acknowledge an event that it has just taken.
    const auto must_wait = [cq] {
        const Call call("ibv_destroy_cq");
        Cq* found = world().cqs.find(cq);
        auto* channel = found != nullptr ? static_cast<CompChannel*>(cq->channel) : nullptr;
        if (channel == nullptr) return false;
        for (auto n = std::erase(channel->events, found); n != 0; --n) silence(channel->fd);
        return found->unacknowledged != 0;
    };
    for (int tries = 0; must_wait() && tries < 10'000; ++tries)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const Call call("ibv_destroy_cq");
    World& w = world();
    Cq* found = call.live(w.cqs, cq);
    if (found == nullptr) return errno;
    const auto uses = [cq](const Qp& qp) { return qp.send_cq == cq || qp.recv_cq == cq; };
    if (!call.require(w.qps.find_if(uses) == nullptr, "a queue pair still uses it")) return EBUSY;
    call.require(found->unacknowledged == 0, "it would wait forever for an acknowledgement");
    w.pinned -= found->pinned;
    w.cqs.destroy(found);
    return 0;
}

int get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
    await_doorbell(channel->fd);
    const Call call("ibv_get_cq_event");
    CompChannel* found = call.live(world().comp_channels, channel);
    if (found == nullptr) return -1;
    if (found->events.empty()) return fail(EAGAIN);
    silence(channel->fd);
    Cq* source = found->events.front();
    found->events.pop_front();
    ++source->unacknowledged;
    *cq = source;
    *cq_context = source->cq_context;
    return 0;
}

void ack_cq_events(ibv_cq* cq, unsigned count) {
    const Call call("ibv_ack_cq_events");
    Cq* found = call.live(world().cqs, cq);
    if (found != nullptr && call.require(count <= found->unacknowledged, "more than were taken")) {
        found->unacknowledged -= count;
    }
}

}  // namespace ibv
}  // namespace rs::test_double
