// An active auto socket's round of its peers, and the local addresses that they need.
#include <algorithm>

#include "core/datagram/auto_socket.hpp"
#include "core/status/off_switch.hpp"
#include "core/verbs/interfaces.hpp"

namespace rs::datagram {
namespace {

using namespace std::chrono_literals;
using status::Reason;

// How long a socket whose busiest peers are beyond UD's reach waits for one that is not.
constexpr auto trial_time = 1s;
// Half of a lease's life, so that a renewal has the other half to succeed.
constexpr auto renewal_age = 750ms;

}  // namespace

void AutoSocket::tend() {
    for (const base::Address& address : tend_peers()) place(address);
    const guest::Lock lock(mutex());
    if (phase() == Phase::active) conclude();
}

// Returns the peers that need place().
std::vector<base::Address> AutoSocket::tend_peers() {
    std::vector<base::Address> unplaced;
    const guest::Lock lock(mutex());
    if (phase() != Phase::dormant) repeat_recalls();
    if (phase() != Phase::active) return unplaced;
    const base::Time now = activity_->clock = base::now();
    activity_->used_at = std::min(activity_->used_at, now);
    schedule(now + tick_period);
    std::erase_if(activity_->responders, [](const auto& entry) { return !entry->is_open(); });

    unsigned lookups = 0;
    activity_->peers.for_each([&](Peer& peer) {
        expire(peer);
        if (peer.lookup && !peer.lease.held) ++lookups;
    });
    activity_->peers.for_each([&](Peer& peer) {
        if (peer.calls < peer_threshold()) return;
        if (responder_at(peer.local) == nullptr && peer.placing.due(now) &&
            unplaced.size() < most_lookups) {
            unplaced.push_back(peer.address);
        }
        if (!peer.local || peer.lookup || peer.sends < peer_threshold()) return;
        const bool renews = peer.lease.held;
        // In a flood they may have found no buffer.
        if (renews && peer.lease.passed == 0 && now > peer.asked_at + review_period)
            send_trials(peer.lease);
        const base::Time due = std::max({peer.asking.next(), peer.mixing.next(),
                                         renews ? peer.asked_at + renewal_age : base::Time()});
        if (now < due) {
            schedule(due);
        } else if (peer.sent_since_asking && (renews || lookups++ < most_lookups)) {
            ask(peer);
        }
    });
    review_backlog();
    return unplaced;
}

void AutoSocket::expire(Peer& peer) {
    const base::Time now = activity_->clock;
    if (peer.lease.held && (now >= peer.lease.expires_at || !peer.lease.route.usable())) {
        activity_->reason = peer.lease.route.usable() ? Reason::lease_lapsed : Reason::lane_failed;
        peer.lease.end();
    }
    Grant& grant = peer.grant;
    if ((now >= grant.expires_at && !grant.recalled_at) ||
        (grant.ticket != 0 && !grant.route.usable())) {
        if (grant.ticket != 0) {
            activity_->reason = grant.route.usable() ? Reason::lease_lapsed : Reason::lane_failed;
        }
        if (grant.lookup) grant.lookup->cancel();
        grant = {};
    }
    peer.seen_at = std::min(peer.seen_at, now);
    if (!peer.in_use() && now - peer.seen_at > idle_time) activity_->peers.erase(peer);
}

// Reports how things stand, and lets go of whatever is no longer needed.
void AutoSocket::conclude() {
    // Without a lease it has no door to be told at.
    if (!managed() && status::read_off_switch()) return withdraw(Reason::switched_off);
    const base::Time now = activity_->clock;
    activity_->reachable = !activity_->responders.empty();
    bool sends = false;
    bool receives = false;
    bool leased = false;
    bool served = false;
    activity_->peers.for_each([&](const Peer& peer) {
        sends = sends || peer.lease.max_message != 0;
        receives = receives || (peer.grant.ticket != 0 && !peer.grant.revoked);
        leased = leased || peer.lease.held || peer.grant.ticket != 0;
        served = served || peer.local;
    });
    if (leased) {
        starting_.succeeded();
    } else if (now - activity_->used_at > idle_time) {
        starting_.succeeded();
        return withdraw(Reason::below_threshold);
    } else if (activity_->unserved && !served && now - activity_->started_at > trial_time) {
        return withdraw(refusal_ = activity_->reason);
    } else if (managed() && now > activity_->managed_until) {
        unmanage();
    }
    const Reason obstacle = activity_->obstacle;
    report_paths(sends, receives, obstacle != Reason::none ? obstacle : activity_->reason);
}

// Finds the local address that faces a busy peer, and offers the datagram service there.
void AutoSocket::place(const base::Address& address) {
    base::Address own;
    {
        const guest::Lock lock(mutex());
        if (phase() != Phase::active) return;
        own = bound();
    }
    const base::Address local = verbs::source_address(own, address);
    const bool is_near = local.same_host(address) || address.is_loopback();
    Reason reason = local ? refusal_of(address, own.port(), is_near) : Reason::multicast;
    if (reason == Reason::none) reason = offer_service(local.with_port(own.port()));
    // Without the port it can still send.
    const bool served = reason == Reason::none || reason == Reason::rdma_port_taken;

    const guest::Lock lock(mutex());
    Peer* peer = phase() == Phase::active ? activity_->peers.find(address) : nullptr;
    if (peer == nullptr) return;
    peer->local = served ? local : base::Address();
    if (reason != Reason::none) peer->placing.failed(activity_->clock);
    activity_->reason = reason == Reason::none ? Reason::peer_silent : reason;
    activity_->unserved = activity_->unserved || !served;
    if (served) schedule();
}

ud::Responder* AutoSocket::responder_at(const base::Address& local) {
    for (const base::Ref<ud::Responder>& responder : activity_->responders) {
        if (responder->local().same_host(local)) return responder.get();
    }
    return nullptr;
}

// With no lock held: loading rdma-core takes long enough to overflow a busy socket.
Reason AutoSocket::offer_service(const base::Address& local) {
    if (responder_at(local) != nullptr) return Reason::none;
    if (activity_->responders.size() == Ports::capacity) return Reason::no_memory;
    activity_->responders.reserve(Ports::capacity);
    base::Ref<ud::Responder> responder = base::make_ref<ud::Responder>(
        local, [this](const base::Address& at, const base::Address& host, ud::Bytes question) {
            return on_question(at, host, question);
        });
    if (const int error = responder ? responder->open() : -ENOMEM) return ud::reason_for(error);
    activity_->responders.push_back(std::move(responder));
    return Reason::none;
}

Reason AutoSocket::prepare_port(const base::Address& local, base::Ref<ud::QueuePair>& port) {
    const Reason reason = find_or_add_port(local, port);
    const guest::Lock lock(mutex());
    if (phase() == Phase::active) activity_->obstacle = reason;
    return reason;
}

// With no lock held. Only the service thread adds and removes an auto socket's queue pairs.
Reason AutoSocket::find_or_add_port(const base::Address& local, base::Ref<ud::QueuePair>& port) {
    ud::Depths depths;
    {
        const guest::Lock lock(mutex());
        if (phase() != Phase::active) return Reason::requested;
        if (const Reason reason = manage(); reason != Reason::none) return reason;
        port = base::Ref<ud::QueuePair>(ports().find(local));
        if (port) return Reason::none;
        if (ports().size() == Ports::capacity) return Reason::no_memory;
        depths = next_depths();
        depths.receive += ud::QueuePair::most_reserved;
    }
    if (const int error = open_port(local, depths, port)) return ud::reason_for(error);
    const guest::Lock lock(mutex());
    ports().add(port);
    wake();  // a sleeper has not armed it
    return Reason::none;
}

}  // namespace rs::datagram
