// A sender's datagrams in the kernel's queue should be older than its unread ones from UD, so that
// a recall keeps their order. Before it uses UDP, the sender therefore asks the receiver which are
// unread, and resends those first. One that has been peeked at stays, as do all if no answer comes.
#include "core/datagram/auto_socket.hpp"
#include "core/datagram/words.hpp"

namespace rs::datagram {
namespace {

using status::Reason;
using std::chrono::milliseconds;

// Fences that come closer cost more than UD saves.
constexpr milliseconds least_gap{20};
// A receiver that takes longer to answer a fence loses its lease, and so holds up one call only.
constexpr milliseconds fence_time{50};
constexpr milliseconds repeat_fence{2};

}  // namespace

AutoSocket::Peer* AutoSocket::fence(Peer* peer, base::Time now, bool is_unfit) {
    const std::uint32_t end = peer->lease.fenced = peer->lease.sequence;
    const auto is_cleared = [&] { return !precedes(peer->lease.cleared, end); };
    if (is_cleared()) return peer;
    for (base::Time due = now; !is_cleared() && base::now() < now + fence_time;) {
        // In a flood it may find no receive buffer.
        if (base::now() >= due) {
            tell(peer->lease, {Kind::fence, 0, 0, end});
            due = base::now() + repeat_fence;
        }
        const base::Address address = peer->address;
        ++peer->lease.fencers;
        nap();
        peer = phase() == Phase::active ? activity_->peers.find(address) : nullptr;
        if (peer == nullptr || peer->lease.fencers == 0) return peer;
        --peer->lease.fencers;
    }
    const bool is_frequent =
        is_unfit && now < std::exchange(peer->mixed_at, base::now()) + least_gap;
    if (is_cleared() && !is_frequent) return peer;
    if (peer->lookup) std::exchange(peer->lookup, {})->cancel();
    peer->lease.end();
    if (is_frequent) peer->mixing.failed(now);
    activity_->reason = is_frequent ? Reason::mixed_sizes : Reason::peer_silent;
    return peer;
}

void AutoSocket::on_fence(Peer& peer, std::uint32_t end) {
    Grant& grant = peer.grant;
    // A word that has ended the lease is the answer too.
    if (grant.revoked) return;
    if (grant.recalled_at && grant.recall.end() == end) return tell(grant, grant.recall);
    kernel_changed();
    // A reader that is so far behind would get every datagram twice over.
    if (next_turn((kernel_state() & POLLIN) != 0) == Inbox::Turn::kernel && inbox().waits())
        return pause(peer);

    // Any that the last fence has left here are ahead of its datagram, and must stay.
    const std::uint32_t first = inbox().first_unread(grant.ticket, grant.fenced).value_or(end);
    // After an overflow the sender may have only the latest, and they take the place of the rest.
    const auto count =
        static_cast<std::uint16_t>(std::min<std::size_t>(end - first, inbox().size()));
    drop(grant.ticket, first, end - count - first);
    grant.recall = {Kind::clear, count, 0, end - count};
    tell(grant, grant.recall);
    if (count != 0) return await_resend(grant);
    grant.fenced = end;
}

}  // namespace rs::datagram
