#include "core/stream/tcp.hpp"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <memory>

#include "core/base/address.hpp"
#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"

namespace rs::stream::tcp {
namespace {

using namespace base::tcp_state;

// State 0 if the kernel is too old to have the counters.
tcp_info info_of(int fd) {
    tcp_info info{};
    socklen_t length = sizeof info;
    if (sys::call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &length) < 0 ||
        length < offsetof(tcp_info, tcpi_dsack_dups)) {
        return {};
    }
    return info;
}

int int_option(int fd, int level, int name) {
    int value = 0;
    sys::get_option(fd, level, name, value);
    return value;
}

std::size_t queue_length(int fd, unsigned long request) {
    int count = 0;
    sys::call(SYS_ioctl, fd, request, &count);
    return std::max(count, 0);
}

ssize_t transfer(long call, int fd, Cursor& data, int flags) {
    constexpr std::size_t batch = 64;
    iovec vectors[batch];
    std::size_t done = 0;
    do {
        msghdr message{nullptr, 0, vectors, 0, nullptr, 0, 0};
        Cursor rest = data;
        for (; message.msg_iovlen < batch && !rest.empty(); ++message.msg_iovlen) {
            const std::span<std::byte> piece = rest.piece();
            vectors[message.msg_iovlen] = {piece.data(), piece.size()};
            rest.advance(piece.size());
        }
        const long count = sys::call(call, fd, &message, flags | MSG_DONTWAIT);
        if (count < 0) return done != 0 ? static_cast<ssize_t>(done) : count;
        data.advance(count);
        done += count;
        // Only a full batch goes on. A further receive could take an error that belongs to the next
        // call.
        if (data.remaining() != rest.remaining() || (flags & MSG_PEEK) != 0 ||
            (call == SYS_recvmsg && !data.empty() && unread(fd) == 0)) {
            break;
        }
    } while (!data.empty());
    return static_cast<ssize_t>(done);
}

void disconnect(int fd) {
    const sockaddr nowhere{AF_UNSPEC, {}};
    sys::call(SYS_connect, fd, &nowhere, sizeof nowhere);
}

void connect_to_itself(int fd) {
    const base::Address any_port = base::Address::local_of(fd).with_port(0);
    // EINVAL: it still has the port that the program bound.
    const long bound = sys::call(SYS_bind, fd, any_port.get(), any_port.length());
    if (bound < 0 && bound != -EINVAL) return;
    const base::Address own = base::Address::local_of(fd);
    // An attempt that a firewall holds up serves as well.
    timeval saved{};
    sys::get_option(fd, SOL_SOCKET, SO_SNDTIMEO, saved);
    sys::set_option(fd, SOL_SOCKET, SO_SNDTIMEO, timeval{0, 1});
    sys::call(SYS_connect, fd, own.get(), own.length());
    sys::set_option(fd, SOL_SOCKET, SO_SNDTIMEO, saved);
}

}  // namespace

bool has_connected(int fd) {
    const tcp_info info = info_of(fd);
    return info.tcpi_state != syn_sent && info.tcpi_state != listening &&
           (info.tcpi_state != closed || info.tcpi_bytes_acked + info.tcpi_bytes_received != 0);
}

status::Reason obstacle(int fd) {
    const tcp_info info = info_of(fd);
    if (info.tcpi_state == 0) return status::Reason::unknown_history;
    if (info.tcpi_state != established) return status::Reason::shut_down;
    // A listener passes its options on, whoever set them.
    const bool special =
        (info.tcpi_options & TCPI_OPT_SYN_DATA) != 0 || int_option(fd, SOL_SOCKET, SO_RCVLOWAT) > 1;
    return special ? status::Reason::socket_option : status::Reason::none;
}

[[gnu::hot]] bool needs_kernel(int level, int name, const void* value, socklen_t length) {
    int number = 0;
    if (value != nullptr && length >= sizeof number) std::memcpy(&number, value, sizeof number);
    if (level == SOL_SOCKET) {
        switch (name) {
            case SO_RCVLOWAT:
                return number != 0 && number != 1;
            case SO_TIMESTAMP_OLD:
            case SO_TIMESTAMP_NEW:
            case SO_TIMESTAMPNS_OLD:
            case SO_TIMESTAMPNS_NEW:
            case SO_TIMESTAMPING_OLD:
            case SO_TIMESTAMPING_NEW:
                return number != 0;
            case SO_MAX_PACING_RATE:
            case SO_PEEK_OFF:
                return number != -1;
            case SO_ATTACH_FILTER:
            case SO_ATTACH_BPF:
                return true;
            default:
                return false;
        }
    }
    if (level != IPPROTO_TCP) return false;
    switch (name) {
        case TCP_INQ:
        case TCP_REPAIR:
        case TCP_FASTOPEN_CONNECT:
            return number != 0;
        case TCP_ULP:
        case TCP_MD5SIG:
        case TCP_MD5SIG_EXT:
            return true;
        default:
            return false;
    }
}

std::optional<std::uint64_t> written_offset(int fd) {
    const tcp_info info = info_of(fd);
    if (info.tcpi_state != established) return {};
    return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
}

std::optional<std::uint64_t> read_offset(int fd) {
    // Bytes may arrive between the two questions. They stop when the receive window is full.
    for (tcp_info before = info_of(fd); before.tcpi_state == established;) {
        const std::size_t waiting = unread(fd);
        const tcp_info after = info_of(fd);
        if (after.tcpi_state == established &&
            after.tcpi_bytes_received == before.tcpi_bytes_received) {
            return after.tcpi_bytes_received - waiting;
        }
        before = after;
    }
    return {};
}

std::size_t unread(int fd) {
    return queue_length(fd, SIOCINQ);
}

std::size_t room(int fd) {
    // The buffer also pays for the kernel's own records.
    const std::size_t usable = buffer_size(fd, SO_SNDBUF) / 2;
    return usable - std::min(usable, queue_length(fd, SIOCOUTQ));
}

std::size_t buffer_size(int fd, int name) {
    return std::max(int_option(fd, SOL_SOCKET, name), 0);
}

void grow_receive_buffer(int fd) {
    // The kernel makes room for a low-water mark, and keeps the room. SO_RCVBUF is capped far
    // lower, and would end autotuning.
    sys::set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 4 << 20);
    sys::set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
}

ssize_t send(int fd, Cursor& data, int flags) {
    return transfer(SYS_sendmsg, fd, data, flags);
}

ssize_t receive(int fd, Cursor& data, int flags) {
    return transfer(SYS_recvmsg, fd, data, flags & ~MSG_WAITALL);
}

ssize_t peek(int fd, Cursor& data, int flags, std::size_t skip) {
    if (skip == 0) return receive(fd, data, flags);
    const std::size_t length = std::min(unread(fd), skip + data.remaining());
    if (length <= skip) return -EAGAIN;
    const std::unique_ptr<std::byte[]> all(new (std::nothrow) std::byte[length]);
    if (!all) return -ENOMEM;
    const long count = sys::call(SYS_recvfrom, fd, all.get(), length, MSG_PEEK | MSG_DONTWAIT);
    if (count <= static_cast<long>(skip)) return -EAGAIN;
    data.fill_from(all.get() + skip, count - skip);
    return count - static_cast<long>(skip);
}

ssize_t send(int fd, std::span<const std::byte> bytes) {
    return sys::call(SYS_sendto, fd, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

void push(int fd) {
    if (queue_length(fd, SIOCOUTQNSD) == 0) return;
    const int previous = int_option(fd, IPPROTO_TCP, TCP_NODELAY);
    sys::set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    if (previous == 0) sys::set_option(fd, IPPROTO_TCP, TCP_NODELAY, 0);
}

void reset(int fd) {
    const bool was_closed = info_of(fd).tcpi_state == closed;
    disconnect(fd);
    // Only ending a live connection leaves ECONNRESET behind, and the first may have been taken.
    if (was_closed) {
        connect_to_itself(fd);
        disconnect(fd);
    }
    // It fails, but leaves the socket reading and polling as one that the peer has reset.
    sys::call(SYS_shutdown, fd, SHUT_RDWR);
}

}  // namespace rs::stream::tcp
