#include "core/stream/tcp.hpp"

#include <linux/filter.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <atomic>
#include <climits>
#include <memory>

#include "core/base/address.hpp"
#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/small_file.hpp"

namespace rs::stream::tcp {
namespace {

using namespace base::tcp_state;

// What we use of tcp_info, which is large for a program's stack.
struct Info {
    std::uint8_t tcpi_state;
    std::uint8_t tcpi_options;
    std::uint32_t tcpi_last_data_recv;
    std::uint32_t tcpi_snd_wnd;
    std::uint64_t tcpi_bytes_acked;
    std::uint64_t tcpi_bytes_received;
};

// State 0 if the kernel is too old to have the counters.
BOOST_NOINLINE Info info_of(int fd) {
    tcp_info info{};
    socklen_t length = sizeof info;
    if (sys::call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &length) < 0 ||
        length < offsetof(tcp_info, tcpi_segs_out)) {
        return {};
    }
    return {info.tcpi_state,   info.tcpi_options,     info.tcpi_last_data_recv,
            info.tcpi_snd_wnd, info.tcpi_bytes_acked, info.tcpi_bytes_received};
}

int int_option(int fd, int level, int name) {
    int value = 0;
    sys::get_option(fd, level, name, value);
    return value;
}

std::size_t default_low_water() {
    static constinit std::atomic<std::size_t> known{0};
    if (known == 0) {
        known = std::max<std::size_t>(
            guest::read_number("/proc/sys/net/ipv4/tcp_notsent_lowat").value_or(UINT_MAX), 1);
    }
    return known;
}

std::size_t queue_length(int fd, unsigned long request) {
    int count = 0;
    sys::call(SYS_ioctl, fd, request, &count);
    return std::max(count, 0);
}

[[gnu::hot]] ssize_t transfer(long call, int fd, Cursor& data, const msghdr& ancillary, int flags) {
    constexpr std::size_t batch = 32;
    iovec vectors[batch];
    std::size_t done = 0;
    do {
        msghdr message{nullptr, 0, vectors, 0, ancillary.msg_control, ancillary.msg_controllen, 0};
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

std::uint64_t acknowledged_in(const Info& info, bool is_client) {
    return info.tcpi_bytes_acked - (is_client && info.tcpi_bytes_acked != 0 ? 1 : 0);  // the SYN
}

bool has_peers_fin(const Info& info) {
    const std::uint8_t state = info.tcpi_state;
    return state == close_wait || state == last_ack || state == base::tcp_state::closing;
}

std::uint64_t arrived_in(const Info& info) {
    return info.tcpi_bytes_received - (has_peers_fin(info) ? 1 : 0);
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
    const Info info = info_of(fd);
    return info.tcpi_state != syn_sent && info.tcpi_state != listening &&
           (info.tcpi_state != closed || info.tcpi_bytes_acked + info.tcpi_bytes_received != 0);
}

status::Reason obstacle(int fd) {
    if (!guest::lanes_are_survivable()) return status::Reason::seccomp;
    // MPTCP answers for one of its subflows.
    if (int_option(fd, SOL_SOCKET, SO_PROTOCOL) != IPPROTO_TCP)
        return status::Reason::uncounted_bytes;
    const Info info = info_of(fd);
    if (info.tcpi_state == 0) return status::Reason::unknown_history;
    if (info.tcpi_state != established) return status::Reason::shut_down;
    // A listener passes its options on, whoever set them.
    const bool special =
        (info.tcpi_options & TCPI_OPT_SYN_DATA) != 0 || int_option(fd, SOL_SOCKET, SO_RCVLOWAT) > 1;
    return special ? status::Reason::socket_option : status::Reason::none;
}

// Not from bytes_sent, which counts twice a segment that a queue or a firewall on this host drops.
Written written(int fd, bool is_client) {
    // Acknowledgements may arrive between the two questions. They stop when the queue is empty.
    for (Info before = info_of(fd);;) {
        const std::size_t queued = queue_length(fd, SIOCOUTQ);
        const Info after = info_of(fd);
        if (after.tcpi_bytes_acked == before.tcpi_bytes_acked) {
            return {acknowledged_in(after, is_client) + queued,
                    after.tcpi_state == established || after.tcpi_state == close_wait};
        }
        before = after;
    }
}

std::uint32_t peers_ending(int fd) {
    const Info info = info_of(fd);
    if (info.tcpi_state == closed) return ended;
    return has_peers_fin(info) ? POLLRDHUP : 0;
}

Received received(int fd) {
    // Bytes may arrive between the two questions. They stop when the receive window is full.
    for (Info before = info_of(fd);;) {
        const std::size_t waiting = unread(fd);
        const Info after = info_of(fd);
        if (after.tcpi_bytes_received == before.tcpi_bytes_received)
            return {arrived_in(after), waiting, after.tcpi_state == closed};
        before = after;
    }
}

std::uint64_t acknowledged(int fd, bool is_client) {
    return acknowledged_in(info_of(fd), is_client);
}

std::optional<base::Time> last_arrival(int fd) {
    // First, so that a tick between the two only makes it earlier.
    const base::Time tick = base::now(CLOCK_MONOTONIC_COARSE);
    const Info info = info_of(fd);
    if (info.tcpi_state == 0 || info.tcpi_state == listening) return {};
    return tick - std::chrono::milliseconds(info.tcpi_last_data_recv);
}

std::uint64_t arrived(int fd) {
    return arrived_in(info_of(fd));
}

std::uint64_t carried(int fd, bool is_client) {
    const std::size_t queued = queue_length(fd, SIOCOUTQ);
    const Info info = info_of(fd);
    return queued + acknowledged_in(info, is_client) + arrived_in(info);
}

std::size_t unread(int fd) {
    return queue_length(fd, SIOCINQ);
}

std::size_t unsent(int fd) {
    return queue_length(fd, SIOCOUTQNSD);
}

std::size_t peer_window(int fd) {
    return info_of(fd).tcpi_snd_wnd;
}

std::size_t unsent_low_water(int fd) {
    const int own = int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT);
    const std::size_t mark = own != 0 ? static_cast<unsigned>(own) : default_low_water();
    return mark < INT_MAX ? mark : 0;
}

void read_settings() {
    largest_send_buffer();
    default_low_water();
}

::linger linger_of(int fd) {
    ::linger value{};
    sys::get_option(fd, SOL_SOCKET, SO_LINGER, value);
    return value;
}

std::size_t largest_send_buffer() {
    static constinit std::atomic<std::size_t> known{0};
    if (known == 0) known = 2 * guest::read_number("/proc/sys/net/core/wmem_max").value_or(212992);
    return known;
}

ExtraRoom::ExtraRoom(int fd)
    : fd_(fd),
      buffer_(buffer_size(fd, SO_SNDBUF)),
      low_water_(int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT)) {
    sys::set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT_MAX);
    if (buffer_ >= largest_send_buffer()) return;
    sys::get_option(fd, SOL_SOCKET, SO_BUF_LOCK, locks_);
    sys::set_option(fd, SOL_SOCKET, SO_SNDBUF, INT_MAX);
}

// Before Linux 5.14 the buffer cannot be given back to autotuning, so it stays large.
ExtraRoom::~ExtraRoom() {
    sys::set_option(fd_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, low_water_);
    if (locks_ < 0) return;
    sys::set_option(fd_, SOL_SOCKET, SO_SNDBUF, static_cast<int>(buffer_ / 2));
    sys::set_option(fd_, SOL_SOCKET, SO_BUF_LOCK, locks_);
}

std::size_t buffer_size(int fd, int name) {
    return std::max(int_option(fd, SOL_SOCKET, name), 0);
}

void grow_receive_buffer(int fd) {
    // The kernel makes room for a low-water mark, and keeps the room. SO_RCVBUF is capped far
    // lower, and would end autotuning. This gives 6 MiB, the cap of most kernels. With more, a
    // stopped reader would take far more than programs expect.
    sys::set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 3 << 20);
    sys::set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
}

// Setting either mark wakes the waiters that it is for. If there is no room, the poll has the
// kernel tell them when there is.
void renew_edges(int fd) {
    sys::events_now(fd, POLLOUT);
    sys::set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT,
                    int_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT));
    if (int_option(fd, SOL_SOCKET, SO_RCVLOWAT) == 1)
        sys::set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
}

[[gnu::hot]] ssize_t send(int fd, Cursor& data, const msghdr& ancillary, int flags) {
    return transfer(SYS_sendmsg, fd, data, ancillary, flags);
}

ssize_t receive(int fd, Cursor& data, int flags) {
    return transfer(SYS_recvmsg, fd, data, {}, flags & ~MSG_WAITALL);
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

bool push(int fd) {
    if (unsent(fd) == 0) return true;
    const int previous = int_option(fd, IPPROTO_TCP, TCP_NODELAY);
    sys::set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    if (previous == 0) sys::set_option(fd, IPPROTO_TCP, TCP_NODELAY, 0);
    return unsent(fd) == 0;
}

void acknowledge(int fd) {
    // An even value lets later ones be delayed as before.
    sys::set_option(fd, IPPROTO_TCP, TCP_QUICKACK, 2);
}

void set_deaf(int fd, bool deaf) {
    // It keeps one byte of each packet, and the kernel rounds that up to the TCP header.
    sock_filter headers_only = BPF_STMT(BPF_RET | BPF_K, 1);
    if (deaf) {
        sys::set_option(fd, SOL_SOCKET, SO_ATTACH_FILTER, sock_fprog{1, &headers_only});
    } else {
        sys::set_option(fd, SOL_SOCKET, SO_DETACH_FILTER, 0);
    }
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
