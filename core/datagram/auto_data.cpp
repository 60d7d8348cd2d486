// The program's datagrams on an auto socket.
#include <sys/ioctl.h>

#include <algorithm>

#include "core/base/sys.hpp"
#include "core/datagram/auto_socket.hpp"

namespace rs::datagram {
namespace {

constexpr std::int64_t uncounted = ud::LeaseHeader::uncounted;

}  // namespace

AutoSocket::Peer* AutoSocket::count(const base::Address& address) {
    if (phase() != Phase::active) return nullptr;
    activity_->used_at = since_last_tend;
    Peer* peer = address ? activity_->peers.find_or_add(address) : nullptr;
    if (peer == nullptr) return nullptr;
    peer->seen_at = since_last_tend;
    if (++peer->calls == peer_threshold()) schedule();
    return peer;
}

void AutoSocket::count_sent(Peer& peer) {
    peer.sent_since_asking = true;
    peer.lease.after_kernel = peer.lease.sequence;
    if (++peer.sends == peer_threshold()) schedule();
}

ssize_t AutoSocket::try_send(Cursor& data, const msghdr& message, int flags, std::size_t /*done*/) {
    if (keeps_error()) return take_error();
    collect();  // a revocation may have come
    Peer* peer = phase() == Phase::active ? activity_->peers.find(destination(message)) : nullptr;
    if (peer == nullptr || !peer->lease.held || !peer->lease.route.usable())
        return send_to_kernel(message, flags);

    Lease& lease = peer->lease;
    const std::size_t size = data.remaining();
    const base::Time now = base::now();
    if (ud::LeaseHeader::size + size <= lease.max_message && now < lease.expires_at && !corked_ &&
        lease.fencers == 0 && !lease.probe.due(now) && suits_ud(message, flags)) {
        const ud::LeaseHeader header{Kind::data, lease.kernel_before, lease.ticket, lease.sequence};
        const int error = lease.route.send(lease.queue_pair, header.encode().bytes(), data);
        if (error == -EAGAIN) return error;
        if (error == 0) {
            activity_->retained.add(lease.ticket, lease.sequence++, data);
            lease.used_at = now;
            lease.kernel_before = 0;
            peer->sent_since_asking = true;
            peer->seen_at = activity_->used_at = since_last_tend;
            status()->lane_sent.add(size);
            return static_cast<ssize_t>(size);
        }
    }
    const bool is_too_large =
        lease.max_message != 0 && ud::LeaseHeader::size + size > lease.max_message;
    peer = fence(peer, now, is_too_large || !suits_ud(message, flags));
    const ssize_t result = send_to_kernel(message, flags);
    if (result >= 0 && !corked_ && peer != nullptr && peer->lease.held) {
        peer->lease.probe.sent(now);
        if (peer->lease.kernel_before != uncounted) ++peer->lease.kernel_before;
    }
    return result;
}

ssize_t AutoSocket::try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) {
    const ssize_t result = DatagramSocket::try_receive(data, message, flags, done);
    if (phase() == Phase::dormant) unmanage();
    return result;
}

ssize_t AutoSocket::send_to_kernel(const msghdr& message, int flags) {
    const ssize_t result = sys::call(SYS_sendmsg, fd(), &message, flags | MSG_DONTWAIT);
    if (result < 0) {
        kernel_changed();
        return result;
    }
    // A lease's first datagram is a probe, so this also learns of a cork from before it was
    // managed.
    corked_ = (flags & MSG_MORE) != 0;
    add_kernel_bytes(static_cast<std::size_t>(result));
    if (Peer* peer = count(destination(message))) count_sent(*peer);
    return result;
}

bool AutoSocket::admit(ud::Message& message) {
    const std::optional<ud::LeaseHeader> header = ud::LeaseHeader::parse(message.bytes);
    if (header && header->kind >= Kind::passed) {
        on_granters_word(*header);
        return false;
    }
    if (header && (header->kind == Kind::resent || header->kind == Kind::cleared)) {
        on_resent(*header);
        return false;
    }
    Peer& peer = activity_->peers[header ? header->ticket : 0];
    Grant& grant = peer.grant;
    if (!header || grant.ticket == 0 || grant.ticket != header->ticket ||
        grant.queue_pair != message.source_queue_pair) {
        count_malformed();
        return false;
    }
    if (header->kind != Kind::data) {
        on_holders_word(peer, *header, message.bytes.size());
        return false;
    }
    message.ticket = header->ticket;
    message.sequence = header->sequence;
    grant.sequence = header->sequence + 1;
    const std::int64_t before = header->count + std::exchange(grant.kernel_balance, 0);
    message.kernel_before =
        header->count == uncounted ? uncounted : std::clamp(before, {}, uncounted);
    message.bytes = message.bytes.subspan(ud::LeaseHeader::size);
    message.source = peer.address;
    peer.seen_at = activity_->used_at = since_last_tend;
    if (ud::QueuePair::keep(message)) return true;
    grant.kernel_balance = message.kernel_before;
    return false;
}

ssize_t AutoSocket::receive_from_kernel(Cursor& /*data*/, msghdr& message, int flags,
                                        base::Address& source) {
    return call_recvmsg(message.msg_iov, message.msg_iovlen, message, flags, source);
}

int AutoSocket::kernel_queued() {
    int size = 0;
    sys::call(SYS_ioctl, fd(), FIONREAD, &size);
    return size;
}

// Only a managed call can learn who is sending. One spell of them may fall in a pause, so they
// recur until a peer's question can prompt the next.
void AutoSocket::learn_sources() {
    activity_->anonymous = true;
    if (activity_->reachable || !activity_->learning_sources.due(activity_->clock)) return;
    activity_->learning_sources.failed(activity_->clock);
    manage();
}

bool AutoSocket::heard(const base::Address& source, bool awaited) {
    Peer* peer = count(source);
    if (!source && phase() == Phase::active) learn_sources();
    if (peer == nullptr) return false;
    peer->heard_at = activity_->clock;
    if (!awaited && peer->grant.kernel_balance > -uncounted) --peer->grant.kernel_balance;
    return peer->grant.ticket != 0;
}

}  // namespace rs::datagram
