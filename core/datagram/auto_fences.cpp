// A datagram that goes by UDP would overtake those that are still on the wire. It would also
// overtake a lease's first, which cannot say how many are ahead of it in the kernel's queue, and so
// waits until that is empty. So the sender first asks the receiver, and waits for a round trip.
#include "core/base/futex.hpp"
#include "core/datagram/auto_socket.hpp"
#include "core/datagram/words.hpp"

namespace rs::datagram {
namespace {

using status::Reason;
using std::chrono::milliseconds;

// A soft device may take this long to deliver. Fences that come closer cost more than UD saves.
constexpr milliseconds wire_time{20};
// A receiver that takes longer to answer a fence loses its lease, and so holds up one call only.
constexpr milliseconds fence_time{50};
constexpr milliseconds repeat_fence{2};
constexpr std::chrono::microseconds look_period{50};

}  // namespace

AutoSocket::Peer* AutoSocket::fence(Peer* peer, base::Time now, bool is_unfit) {
    const Lease& lease = peer->lease;
    const bool is_young = lease.fenced_at < lease.started_at &&
                          now < lease.started_at + Inbox::longest_wait + 4 * review_period;
    if (lease.fenced == lease.sequence || (!is_young && now > lease.used_at + wire_time))
        return peer;
    const std::uint32_t end = lease.sequence;
    const auto is_placed = [&] { return !precedes(peer->lease.fenced, end); };
    // Those ahead of the first may be slower on the wire.
    base::Time due = std::max(now, lease.started_at + Inbox::longest_hold);
    for (const base::Time deadline = due + fence_time; !is_placed() && base::now() < deadline;) {
        // In a flood it may find no receive buffer.
        if (base::now() >= due) {
            tell(peer->lease, {Kind::fence, 0, 0, end});
            due = base::now() + repeat_fence;
        }
        if (peer = nap(peer->address); peer == nullptr || !peer->lease.held) return peer;
    }
    peer->lease.fenced_at = base::now();
    const bool is_frequent =
        is_unfit && now < std::exchange(peer->mixed_at, base::now()) + wire_time;
    if (is_placed() && !is_frequent) return peer;
    if (peer->lookup) std::exchange(peer->lookup, {})->cancel();
    peer->lease.end();
    if (is_frequent) peer->mixing.failed(now);
    activity_->reason = is_frequent ? Reason::mixed_sizes : Reason::peer_silent;
    return peer;
}

// Without the lock, on which the service thread would stop answering other sockets' fences.
AutoSocket::Peer* AutoSocket::nap(base::Address peer) {
    const guest::Critical critical;
    mutex().unlock();
    base::nap(look_period);
    mutex().lock();
    collect();
    return phase() == Phase::active ? activity_->peers.find(peer) : nullptr;
}

void AutoSocket::on_fence(Peer& peer, std::uint32_t sequence) {
    // A word that has ended the lease is the answer too.
    if (peer.grant.revoked) return;
    kernel_changed();
    if (!inbox().place(peer.grant.ticket, (kernel_state() & POLLIN) != 0)) return pause(peer);
    tell(peer.grant, {Kind::placed, 0, 0, sequence});
}

}  // namespace rs::datagram
