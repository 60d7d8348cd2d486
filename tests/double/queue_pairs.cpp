// Making queue pairs, and their states.
#include <algorithm>
#include <bit>

#include "tests/double/calls.hpp"
#include "tests/double/world.hpp"

namespace rs::test_double {

Qp* find_qp(std::uint32_t number) {
    return world().qps.find_if([number](const Qp& qp) { return qp.qp_num == number; });
}

// The tables in ibv_modify_qp(3).
int required_attributes(ibv_qp_type type, ibv_qp_state state) {
    const bool datagram = type == IBV_QPT_UD;
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT) {
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    } else if (state == IBV_QPS_RTR && !datagram) {
        mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    } else if (state == IBV_QPS_RTS) {
        mask |= IBV_QP_SQ_PSN;
        if (!datagram) {
            mask |= IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
        }
    }
    return mask;
}

namespace ibv {

ibv_qp* create_qp(ibv_pd* pd, ibv_qp_init_attr* attributes) {
    const Call call("ibv_create_qp");
    World& w = world();
    if (call.live(w.pds, pd) == nullptr || call.live(w.cqs, attributes->send_cq) == nullptr ||
        call.live(w.cqs, attributes->recv_cq) == nullptr) {
        return nullptr;
    }
    const Card& card = card_of(pd->context);
    const ibv_qp_cap& wanted = attributes->cap;
    const auto depth = static_cast<std::uint32_t>(card.spec.max_queue_depth);
    if (!call.require(attributes->send_cq->context == pd->context &&
                          attributes->recv_cq->context == pd->context,
                      "the queues belong to another context") ||
        !call.require(std::max(wanted.max_send_wr, wanted.max_recv_wr) <= depth &&
                          std::max(wanted.max_send_sge, wanted.max_recv_sge) <= max_sge,
                      "beyond the device's reported limits")) {
        return fail_null(EINVAL);
    }
    // No query tells the inline limit, so asking for too much is a fair way to find it.
    if (wanted.max_inline_data > card.spec.max_inline) return fail_null(EINVAL);
    if (attributes->qp_type == IBV_QPT_UD && card.is(Link::iwarp)) return fail_null(EOPNOTSUPP);
    if (static_cast<int>(wanted.max_send_wr) > card.spec.most_sends) return fail_null(EINVAL);
    if (!call.may_allocate(&card)) return nullptr;
    const std::size_t send_size = (196 + wanted.max_inline_data + 63) / 64 * 64;
    const std::size_t pinned = w.pin(std::bit_ceil(wanted.max_send_wr * send_size) +
                                     std::bit_ceil(wanted.max_recv_wr) * std::size_t{16});
    if (pinned == 0) return nullptr;

    ++w.counts.queue_pairs;
    Qp& qp = w.qps.make();
    qp.pinned = pinned;
    qp.context = pd->context;
    qp.qp_context = attributes->qp_context;
    qp.pd = pd;
    qp.send_cq = attributes->send_cq;
    qp.recv_cq = attributes->recv_cq;
    qp.qp_num = w.next_number++;
    qp.qp_type = attributes->qp_type;
    qp.capacity = wanted;
    qp.signal_all = attributes->sq_sig_all != 0;
    return &qp;
}

int modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int mask) {
    const Call call("ibv_modify_qp");
    Qp* found = call.live(world().qps, qp);
    if (found == nullptr) return errno;
    const Card& card = card_of(qp->context);
    const ibv_qp_state state = (mask & IBV_QP_STATE) != 0 ? attributes->qp_state : qp->state;
    if (card.removed) return EIO;
    if (state == IBV_QPS_ERR) {
        break_qp(*found);
        return 0;
    }
    if (qp->state == IBV_QPS_ERR) return EINVAL;
    if (state != qp->state) {
        const int required = required_attributes(qp->qp_type, state);
        const int too_late = state == IBV_QPS_INIT ? 0 : IBV_QP_PORT;
        if (!call.require(state == qp->state + 1, "it skips a state") ||
            !call.require(card.is(Link::iwarp) || (mask & (required | too_late)) == required,
                          "the wrong attributes for this step")) {
            return EINVAL;
        }
    }
    if (!call.may_allocate(&card)) return errno;
    qp->state = state;
    if ((mask & IBV_QP_ACCESS_FLAGS) != 0) found->access = attributes->qp_access_flags;
    if ((mask & IBV_QP_QKEY) != 0) found->qkey = attributes->qkey;
    if ((mask & IBV_QP_DEST_QPN) != 0) found->peer = attributes->dest_qp_num;
    if ((mask & IBV_QP_AV) != 0) {
        found->traffic_class = attributes->ah_attr.grh.traffic_class;
        found->service_level = attributes->ah_attr.sl;
    }
    // Some cards do not compare it with the port's.
    if ((mask & IBV_QP_PATH_MTU) != 0) found->mtu = std::size_t{128} << attributes->path_mtu;
    if ((mask & IBV_QP_RNR_RETRY) != 0) found->rnr_retries = attributes->rnr_retry;
    wake_cards();
    return 0;
}

int destroy_qp(ibv_qp* qp) {
    const Call call("ibv_destroy_qp");
    World& w = world();
    const Qp* found = call.live(w.qps, qp);
    if (found == nullptr) return errno;
    // Some providers take a destroyed queue pair's completions out of the queue, and some do not.
    if (w.below(2) == 0) {
        for (ibv_cq* cq : {qp->send_cq, qp->recv_cq}) {
            std::erase_if(static_cast<Cq*>(cq)->entries,
                          [qp](const Completion& entry) { return entry.wc.qp_num == qp->qp_num; });
        }
    }
    on_connection_broken(*found);
    w.pinned -= found->pinned;
    w.qps.destroy(found);
    wake_cards();
    return 0;
}

}  // namespace ibv
}  // namespace rs::test_double
