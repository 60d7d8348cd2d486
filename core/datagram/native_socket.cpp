// The program's datagrams on a native socket.
#include "core/datagram/native_socket.hpp"

#include <fcntl.h>
#include <netinet/udp.h>

#include "core/base/sys.hpp"

namespace rs::datagram {
namespace {

// How many packets that are not the program's one call may discard before it lets others run.
constexpr int longest_skim = 256;

base::Address no_address(int family) {
    sockaddr_in6 any{};
    any.sin6_family = static_cast<sa_family_t>(family);
    return {reinterpret_cast<const sockaddr*>(&any), sizeof any};
}

}  // namespace

NativeSocket::NativeSocket(int fd, int domain, const config::Policy& policy)
    : DatagramSocket(fd, domain, policy) {
    set_managed(true);
    status()->reason = status::Reason::searching;
}

void NativeSocket::forget_parent() {
    DatagramSocket::forget_parent();
    static_cast<void>(activity_.release());
    next_size_.reset();
    set_managed(true);
    status()->reason = status::Reason::searching;
}

bool NativeSocket::leave(status::Reason /*reason*/) {
    return false;
}

// The backlog's file also tells the next program that the socket is native.
void NativeSocket::process_spawning() {
    bool inherited = false;
    for (int at = next_descriptor(*this, 0); at >= 0; at = next_descriptor(*this, at + 1))
        inherited = inherited || sys::call(SYS_fcntl, at, F_GETFD) == 0;
    if (inherited && !guest::in_vfork_child()) process_forking();
    backlog().bequeath(inherited);
    if (!inherited) return;
    {
        const guest::Lock lock(mutex());
        if (phase() != Phase::active) return;
        // The program is most likely a helper, and rdma-core never goes back to UDP.
        bool serves_rdma_core = false;
        activity_->peers.for_each([&](const Peer& peer) {
            serves_rdma_core |= !peer.answers_trials && peer.announced_at != base::Time();
        });
        if (!serves_rdma_core) withdraw(status::Reason::exec);
    }
    await_withdrawal();
}

void NativeSocket::before_close() {
    {
        const guest::Lock lock(mutex());
        if (closed() || phase() == Phase::dormant || !backlog().is_open()) return;
        collect();
        if (!has_unread() && activity_->received_at == base::Time()) return;
        withdraw(status::Reason::shared_by_fork);
    }
    await_withdrawal();
}

int NativeSocket::set_option(int fd, int level, int name, const void* value, socklen_t length) {
    // These would join, split or read packets, each of which has a header.
    if ((level == IPPROTO_UDP && (name == UDP_CORK || name == UDP_SEGMENT || name == UDP_GRO)) ||
        (level == SOL_SOCKET &&
         (name == SO_PEEK_OFF || name == SO_ATTACH_FILTER || name == SO_ATTACH_BPF))) {
        return -ENOPROTOOPT;
    }
    const int result = DatagramSocket::set_option(fd, level, name, value, length);
    // Its queue pairs may be on other interfaces.
    if (result == 0 && level == SOL_SOCKET && (name == SO_BINDTODEVICE || name == SO_BINDTOIFINDEX))
        evict(status::Reason::socket_option);
    if ((level == IPPROTO_IP && name == IP_TOS) || (level == IPPROTO_IPV6 && name == IPV6_TCLASS) ||
        (level == SOL_SOCKET && name == SO_PRIORITY)) {
        follow_marking();
    }
    return result;
}

ssize_t NativeSocket::try_send(Cursor& data, const msghdr& message, int flags,
                               std::size_t /*done*/) {
    if ((flags & MSG_MORE) != 0) return -EOPNOTSUPP;
    if (keeps_error()) return take_error();
    const base::Address target = destination(message);
    if (!target) return message.msg_name == nullptr ? -EDESTADDRREQ : -EINVAL;
    if (data.remaining() > ud::UdpHeader::max_packet - ud::UdpHeader::size_for(target.family())) {
        return -EMSGSIZE;
    }
    kernel_state();  // takes in the peers' answers
    collect();
    Peer* peer = phase() == Phase::active ? activity_->peers.find(target) : nullptr;
    if (peer != nullptr && suits_ud(message, flags)) {
        const ssize_t result = send_by_ud(*peer, data);
        if (result != -EIO) return result;
    }
    return send_by_udp(target, data, message, flags);
}

// -EIO if it has to go by UDP.
ssize_t NativeSocket::send_by_ud(Peer& peer, const Cursor& data) {
    const base::Time now = base::now();
    const ud::Trial word =
        peer.answers_trials && peer.sent_by_udp ? ud::Trial::offered : ud::Trial::none;
    const ud::Encoded header =
        ud::SourceHeader{peer.local.with_port(bound().port()), 0, word}.encode();
    if (header.size + data.remaining() > proven_size(peer, now) || peer.probe.due(now)) return -EIO;
    if (const int error = peer.route.send(peer.queue_pair, header.bytes(), data)) return error;
    peer.sent_by_udp = false;
    status()->lane_sent.add(data.remaining());
    return static_cast<ssize_t>(data.remaining());
}

ssize_t NativeSocket::send_by_udp(const base::Address& target, Cursor data, const msghdr& message,
                                  int flags) {
    Peer* peer = meet(target);
    const ud::QueuePair* port = peer != nullptr ? port_for(*peer) : nullptr;
    const ud::Encoded header =
        ud::UdpHeader{false, port != nullptr ? port->number() : ud::UdpHeader::no_queue_pair,
                      ud::Trial::offered}
            .encode(peer != nullptr && peer->local ? peer->local : no_address(target.family()));
    const std::size_t size = data.remaining();
    Packet packet;
    data.copy_to(std::copy_n(header.data.data(), header.size, packet.data()), size);
    iovec whole{packet.data(), header.size + size};
    msghdr framed = message;
    framed.msg_iov = &whole;
    framed.msg_iovlen = 1;

    const ssize_t result = sys::call(SYS_sendmsg, fd(), &framed, flags | MSG_DONTWAIT);
    if (result < 0) {
        kernel_changed();
        return result;
    }
    has_sent_ = true;
    if (bound().port() == 0) read_names();
    if (peer != nullptr) {
        peer->probe.sent(activity_->clock);
        peer->sent_by_udp = true;
        try_path(*peer);
    }
    add_kernel_bytes(size);
    return static_cast<ssize_t>(size);
}

// Discards control and malformed packets, and returns the whole size of the next that is neither.
ssize_t NativeSocket::next_packet(Packet& packet, msghdr& message, int flags,
                                  base::Address& source) {
    const bool peek = (flags & MSG_PEEK) != 0;
    const msghdr offered = message;
    for (int skimmed = 0; skimmed < longest_skim; ++skimmed) {
        iovec whole{packet.data(), packet.size()};
        const ssize_t size = call_recvmsg(&whole, 1, message, flags | MSG_TRUNC, source);
        const bool answered = std::exchange(next_size_, std::nullopt).has_value();
        if (size < 0) return size;
        const auto length = static_cast<std::size_t>(size);
        const std::optional<ud::UdpHeader> header =
            length <= packet.size() ? ud::UdpHeader::parse({packet.data(), length}, source.family())
                                    : std::nullopt;
        if (!header) count_malformed();
        if (header && (!answered || header->control)) on_header(source, *header);
        if (header && !header->control) {
            if (peek) next_size_ = length - ud::UdpHeader::size_for(source.family());
            return size;
        }
        message = offered;
        if (peek) keep_error(sys::call(SYS_recvfrom, fd(), nullptr, 0, MSG_DONTWAIT));
    }
    // There is more to look at, and the kernel will raise no new edge for it.
    if (phase() != Phase::dormant || start()) schedule();
    return -EAGAIN;
}

ssize_t NativeSocket::receive_from_kernel(Cursor& data, msghdr& message, int flags,
                                          base::Address& source) {
    watch_kernel();
    Packet packet;
    ssize_t size = next_packet(packet, message, flags, source);
    if (size == -ECONNREFUSED && !has_sent_) size = next_packet(packet, message, flags, source);
    if (size < 0) return size;
    const ud::Bytes whole(packet.data(), static_cast<std::size_t>(size));
    return copy_out(whole.subspan(ud::UdpHeader::size_for(source.family())), data, message, flags);
}

// An error that only our own answers can have caused is none of the program's business.
void NativeSocket::keep_error(ssize_t result) {
    if (result < 0 && result != -EAGAIN && has_sent_) DatagramSocket::keep_error(result);
}

std::uint32_t NativeSocket::kernel_state() {
    watch_kernel();
    std::uint32_t events = kernel_events();
    if ((events & POLLIN) == 0) next_size_.reset();
    if ((events & (POLLIN | POLLERR)) != 0 && !next_size_) {
        Packet packet;
        msghdr message{};
        base::Address source;
        for (ssize_t size = 0; (size = next_packet(packet, message, MSG_PEEK, source)) < 0;) {
            keep_error(size);
            if (size != -ECONNREFUSED) break;
        }
        if (!next_size_ || (events & POLLERR) != 0) kernel_changed();
        if ((events & POLLERR) != 0) events = kernel_events();
        if (!next_size_ && (events & POLLRDHUP) == 0) events &= ~(POLLIN | POLLRDNORM);
    }
    return events | (keeps_error() ? POLLERR : 0);
}

// A program that only sends never reads its peers' answers, and one that is busy reads them late.
void NativeSocket::on_kernel_event(std::uint32_t events) {
    if ((events & POLLIN) != 0) {
        const guest::Lock lock(mutex());
        if (!closed()) kernel_state();
    }
    notify(events);
}

bool NativeSocket::admit(ud::Message& message) {
    const std::optional<ud::SourceHeader> header = ud::SourceHeader::parse(message.bytes);
    base::Address source = header ? header->source : base::Address();
    if (source && source.port() == 0) {
        // rdma-core's socket leaves the port out if it was not bound before it first sent.
        activity_->peers.for_each([&](const Peer& peer) {
            if (peer.queue_pair == message.source_queue_pair && peer.address.same_host(source)) {
                source = peer.address;
            }
        });
    }
    // The header is only a claim. The kernel takes no other family, nor loopback from outside.
    const base::Address& local = message.owner->local();
    if (!header || source.family() != local.family() ||
        (source.is_loopback() && !local.is_loopback())) {
        count_malformed();
        return false;
    }
    Peer* peer = activity_->peers.find(source);
    if (header->trial > ud::Trial::offered) {
        if (peer != nullptr && peer->local && phase() == Phase::active)
            announce(*peer, message.owner->number(), header->trial);
        return false;
    }
    // The header cannot say how many went by UDP before it, so a run of those is taken to go on.
    const unsigned seen = peer != nullptr ? std::exchange(peer->kernel_seen, 0) : 0;
    const bool follows_one = seen == 0 && header->trial == ud::Trial::offered;
    message.kernel_before = seen > 1 ? ud::LeaseHeader::uncounted : follows_one ? 1 : 0;
    message.bytes = message.bytes.subspan(header->size);
    message.source = peer != nullptr ? peer->address : source;
    if (activity_->received_at == base::Time()) schedule();
    activity_->received_at = activity_->clock;
    return true;
}

bool NativeSocket::heard(const base::Address& source, bool awaited) {
    Peer* peer = activity_ ? activity_->peers.find(source) : nullptr;
    if (peer == nullptr) return false;
    if (!awaited) ++peer->kernel_seen;
    return peer->queue_pair != ud::UdpHeader::no_queue_pair;
}

}  // namespace rs::datagram
