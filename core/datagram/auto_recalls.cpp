// A backlog belongs to the kernel, where any holder of the socket can read it. Only the sender can
// put a datagram there with its own address, so the receiver recalls what it has not read, the
// sender resends it by UDP, and the receiver then drops its copy.
#include "core/base/sys.hpp"
#include "core/datagram/auto_socket.hpp"
#include "core/datagram/words.hpp"

namespace rs::datagram {
namespace {

using status::Reason;
using std::chrono::milliseconds;

constexpr milliseconds repeat_period{50};
// By then the receiver has read or recalled all that it can.
constexpr milliseconds recall_time{1000};

}  // namespace

void AutoSocket::before_close() {
    {
        const guest::Lock lock(mutex());
        if (closed() || phase() == Phase::dormant) return;
        collect();
        if (phase() == Phase::active)
            dismiss_peers(may_have_other_holders() ? Reason::shared_by_fork
                                                   : Reason::below_threshold);
        if (!awaits_peers()) return;
    }
    block_until(base::now() + answer_time, [this]() -> ssize_t {
        collect();
        return phase() != Phase::dormant && awaits_peers() ? -EAGAIN : 0;
    });
    const guest::Lock lock(mutex());
    if (phase() != Phase::dormant) stop_awaiting_peers();
}

void AutoSocket::dismiss_peers(Reason reason) {
    // Another holder may be unable to see what stays, so for it late is better than never.
    const bool stays = reason == Reason::socket_option ||
                       occasion_for(reason) == Occasion::request ||
                       occasion_for(reason) == Occasion::vacate;
    Kind how = stays ? Kind::recall : Kind::surrender;
    // After a connect, the kernel would refuse other sources' datagrams.
    if (reason == Reason::below_threshold || closed()) how = Kind::revoke;
    // One that the program has peeked at belongs to the next holder too.
    if (how != Kind::revoke && !stays) inbox().pin(Inbox::Turn::nobody);
    const base::Time now = base::now();
    activity_->peers.for_each([&](Peer& peer) {
        if (peer.lookup) std::exchange(peer.lookup, {})->cancel();
        if (peer.grant.lookup) std::exchange(peer.grant.lookup, {})->cancel();
        Lease& lease = peer.lease;
        lease.end();
        const bool recent =
            lease.route.usable() && now - std::exchange(lease.used_at, {}) < recall_time;
        lease.leaving = !closed() && (lease.leaving || recent);
        if (recent && lease.leaving) tell(lease, {Kind::leaving});
        revoke(peer.grant, how);
    });
}

// The word or its answer may have found no receive buffer.
void AutoSocket::repeat_recalls() {
    const base::Time now = base::now();
    activity_->peers.for_each([&](Peer& peer) {
        Grant& grant = peer.grant;
        if (!grant.recalled_at || !grant.route.usable()) return;
        if (now >= grant.repeats_at) {
            grant.repeats_at = now + repeat_period;
            tell(grant, grant.recall);
        }
        schedule(grant.repeats_at);
    });
}

bool AutoSocket::awaits_peers() {
    bool awaits = false;
    activity_->peers.for_each(
        [&](const Peer& peer) { awaits = awaits || peer.lease.leaving || peer.grant.recalled_at; });
    return awaits && !closed();
}

// A late resend would come twice.
void AutoSocket::give_up_recall(Grant& grant) {
    if (std::exchange(grant.recalled_at, std::nullopt) && grant.route.usable())
        tell(grant, {Kind::kept});
}

void AutoSocket::stop_awaiting_peers() {
    activity_->peers.for_each([](Peer& peer) { give_up_recall(peer.grant); });
}

void AutoSocket::review_backlog() {
    const base::Time now = activity_->clock;
    const bool due = now >= activity_->reviewed_at + review_period;
    if (due) activity_->reviewed_at = now;
    const bool backlog = due && inbox().has_backlog(now);
    activity_->peers.for_each([&](Peer& peer) {
        Grant& grant = peer.grant;
        if (grant.recalled_at && now > *grant.recalled_at + answer_time) give_up_recall(grant);
        if (grant.ticket == 0) return;
        if (backlog && !grant.revoked && inbox().first_unread(grant.ticket)) pause(peer);
        if (!grant.revoked || grant.recalled_at) schedule(activity_->reviewed_at + review_period);
    });
    thaw();
}

void AutoSocket::pause(Peer& peer) {
    revoke(peer.grant, Kind::recall);
    peer.stalled_at = activity_->clock;
    activity_->reason = Reason::paused;
}

// The ticket stays good for what is already on its way.
void AutoSocket::revoke(Grant& grant, Kind how) {
    if (grant.ticket == 0 || !grant.route.usable()) return;
    const std::optional<std::uint32_t> unread = inbox().first_unread(grant.ticket);
    // An earlier recall may have left some here.
    if (std::exchange(grant.revoked, true) && (how != Kind::surrender || !unread || grant.left))
        return;
    grant.recall = {how, 0, 0, unread.value_or(grant.sequence)};
    tell(grant, grant.recall);
    if (how != Kind::revoke) await_resend(grant);
}

void AutoSocket::await_resend(Grant& grant) {
    grant.recalled_at = base::now();
    grant.repeats_at = *grant.recalled_at + repeat_period;
    schedule(grant.repeats_at);
    inbox().freeze(true);
}

// The program must not read a datagram that may be on its way again.
void AutoSocket::thaw() {
    bool awaits = false;
    activity_->peers.for_each([&](const Peer& peer) { awaits = awaits || peer.grant.recalled_at; });
    const bool was_frozen = inbox().frozen();
    inbox().freeze(awaits);
    if (was_frozen && !awaits) notify(POLLIN);
}

void AutoSocket::on_holders_word(Peer& peer, const ud::LeaseHeader& header, std::size_t size) {
    Grant& grant = peer.grant;
    if (header.kind == Kind::fence) return on_fence(peer, header.sequence);
    if (header.kind == Kind::trial)
        return tell(grant, {Kind::passed, static_cast<std::uint16_t>(size)});
    // It is leaving. It waits for one answer, and a recall that is on its way will do.
    if (!grant.recalled_at || !grant.revoked) {
        grant.revoked = false;
        revoke(grant, inbox().first_unread(grant.ticket) ? Kind::recall : Kind::revoke);
    }
    grant.left = true;
}

// The datagrams hold their ticket, so this works after their grant has ended too.
void AutoSocket::drop(std::uint64_t ticket, std::uint32_t sequence, std::uint32_t count) {
    ud::Messages dropped;
    const int awaited = inbox().take(ticket, sequence, count, dropped);
    while (ud::Message* message = dropped.pop_front()) ud::QueuePair::recycle(*message);
    Grant& grant = activity_->peers[ticket].grant;
    if (grant.ticket == ticket) grant.kernel_balance += awaited;
}

void AutoSocket::on_resent(const ud::LeaseHeader& header) {
    const bool was_hidden = inbox().frozen();
    drop(header.ticket, header.sequence, header.count);
    Grant& grant = activity_->peers[header.ticket].grant;
    // A recall may have followed the answer to a fence, and is then still open.
    const bool is_answer = header.kind == Kind::resent || grant.recall.kind < Kind::recall;
    if (grant.ticket == header.ticket && grant.recalled_at && is_answer) {
        grant.recalled_at.reset();
        grant.kernel_balance += header.count;
        grant.fenced = grant.recall.end();
    }
    thaw();
    kernel_changed();
    was_hidden ? notify(POLLIN) : wake();
}

void AutoSocket::on_granters_word(const ud::LeaseHeader& header) {
    activity_->peers.for_each([&](Peer& peer) {
        Lease& lease = peer.lease;
        if (header.ticket == 0 || lease.ticket != header.ticket) return;
        if (header.kind == Kind::kept) return lease.recalled.reset();
        if (header.kind == Kind::clear) {
            if (header.end() != lease.fenced) return;
            lease.cleared = lease.fenced;
            if (header.count != 0) note_recall(lease, header);
            return;
        }
        if (header.kind == Kind::passed) {
            if (!lease.held || header.count > lease.route.max_message()) return;
            lease.passed = std::max<std::size_t>(lease.passed, header.count);
            lease.max_message = std::max(lease.max_message, lease.passed);
            return;
        }
        // The answer to a renewal may have crossed it.
        if (peer.lookup) std::exchange(peer.lookup, {})->cancel();
        lease.end();
        if (std::exchange(lease.leaving, false)) wake();
        lease.used_at = {};
        activity_->reason = Reason::peer_returned;
        if (header.kind != Kind::revoke) note_recall(lease, header);
    });
}

void AutoSocket::note_recall(Lease& lease, const ud::LeaseHeader& recall) {
    lease.recalled = recall;
    activity_->recalled = true;
}

// If this process was stopped, the same batch may take a recall back.
void AutoSocket::after_admitting() {
    if (!activity_ || !std::exchange(activity_->recalled, false)) return;
    activity_->peers.for_each([this](Peer& peer) {
        if (const auto recall = std::exchange(peer.lease.recalled, std::nullopt))
            resend(peer, *recall);
    });
}

// A recall that is repeated gets the same answer.
void AutoSocket::resend(Peer& peer, const ud::LeaseHeader& recall) {
    sockaddr_in6 name{};
    socklen_t length = sizeof name;
    peer.address.copy_out(domain(), reinterpret_cast<sockaddr*>(&name), &length);
    const auto send = [&](const Retained::Entry& entry) {
        for (int tries = 0; tries < 3; ++tries) {
            if (sys::call(SYS_sendto, fd(), entry.payload(), entry.size,
                          MSG_DONTWAIT | MSG_NOSIGNAL, &name, length) >= 0) {
                return true;
            }
            pollfd room{fd(), POLLOUT, 0};
            timespec limit = base::to_timespec(review_period);
            sys::call(SYS_ppoll, &room, 1, &limit, nullptr, 0);
        }
        return false;
    };
    Lease& lease = peer.lease;
    const bool goes_on = recall.kind == Kind::clear;
    const std::uint32_t end = goes_on ? recall.end() : lease.sequence;
    const std::uint32_t from =
        recall.kind == Kind::surrender ? recall.sequence : lease.after_kernel;
    ud::LeaseHeader done{goes_on ? Kind::cleared : Kind::resent};
    activity_->retained.for_each([&](Retained::Entry& entry) {
        if (entry.ticket != lease.ticket || precedes(entry.sequence, recall.sequence)) return true;
        if (!precedes(entry.sequence, end)) return false;
        if (!entry.resent && precedes(entry.sequence, from)) {
            done.count = 0;
            return true;
        }
        if (done.count == 0) done.sequence = entry.sequence;
        if (entry.sequence - done.sequence >= UINT16_MAX) return false;
        if (!entry.resent) {
            // Behind a cork it would become part of the program's next datagram.
            if (corked_ || !send(entry)) return false;
            entry.resent = true;
            status().take_back(entry.size);
            add_kernel_bytes(entry.size);
        }
        done.count = entry.sequence - done.sequence + 1;
        return true;
    });
    if (precedes(lease.after_kernel, end)) lease.after_kernel = end;
    kernel_changed();
    tell(lease, done);
}

}  // namespace rs::datagram
