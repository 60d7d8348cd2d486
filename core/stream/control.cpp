// A stream's control calls.
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/stream/create.hpp"
#include "core/stream/stream.hpp"
#include "core/stream/tcp.hpp"
#include "rspreload.h"

namespace rs::stream {
namespace {

using status::Reason;

template <typename T>
int copy_option(const T& option, void* value, socklen_t* length) {
    *length = std::min<socklen_t>(*length, sizeof option);
    std::memcpy(value, &option, *length);
    return 0;
}

}  // namespace

// With its epoll registration, an unpromoted connection takes 512 bytes.
static_assert(sizeof(Stream) <= 320);

[[gnu::hot]] base::Ref<Socket> create(int fd, const config::Policy& policy) {
    return base::make_ref<Stream>(fd, policy);
}

base::Ref<Socket> create_listener(int fd, const config::Policy& policy) {
    base::Ref<Stream> stream = base::make_ref<Stream>(fd, policy);
    if (stream) stream->become_listener();
    return stream;
}

[[gnu::hot]] Stream::Stream(int fd, const config::Policy& policy)
    : Socket(fd, true, policy), by_shm_(policy.via_shm) {
    threshold_.restart(limits(by_shm_));
    set_review_every_call(eager());
}

void Stream::become_listener() {
    const guest::Lock lock(mutex());
    is_listener_ = true;
    set_review_every_call(false);
    status()->reason = Reason::listening;
}

int Stream::listen(int fd, int backlog) {
    const int result = Socket::listen(fd, backlog);
    if (result == 0) become_listener();
    return result;
}

[[gnu::hot]] int Stream::connect(int fd, const sockaddr* address, socklen_t length) {
    // This disconnects, and the kernel's counters start again.
    if (address != nullptr && length >= sizeof address->sa_family &&
        address->sa_family == AF_UNSPEC) {
        leave(Reason::socket_option);
    }
    if (!ever_promoted_) {
        const guest::Lock lock(mutex());
        is_client_ = is_client_ || !promotion_;
    }
    return Socket::connect(fd, address, length);
}

[[gnu::hot]] Accepted Stream::accept(int fd, sockaddr* address, socklen_t* length, int flags) {
    Accepted accepted = Socket::accept(fd, address, length, flags);
    if (accepted.fd < 0) return accepted;
    accepted.socket = create(accepted.fd, policy());
    // It has inherited the option.
    if (accepted.socket && pinned_ == Reason::socket_option)
        accepted.socket->leave(Reason::socket_option);
    return accepted;
}

int Stream::shutdown(int fd, int how) {
    if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR) return Socket::shutdown(fd, how);
    if (how == SHUT_RDWR && managed()) {
        const int result = shutdown(fd, SHUT_RD);
        shutdown(fd, SHUT_WR);
        return result;
    }
    std::size_t arrived = 0;
    {
        const guest::Lock lock(mutex());
        Promotion* promotion = refresh();
        if (promotion == nullptr || (kernel_events() & POLLHUP) != 0) {
            const int result = Socket::shutdown(fd, how);
            if (result == 0 && !is_listener_) {
                // Quietly: most connections end this way, and must cost nothing.
                if (promotion_) {
                    pin(Reason::shut_down);
                } else if (pinned_ == Reason::none) {
                    pinned_ = Reason::shut_down;
                }
            }
            kernel_changed();
            return result;
        }
        // The kernel hears of it once the direction is its own again.
        if (pinned_ == Reason::none) pinned_ = Reason::shut_down;
        if (promotion->reason == Reason::none) promotion->reason = Reason::shut_down;
        if (how != SHUT_RD) promotion->shutdown_pending = true;
        if (promotion->receiver.state() == Receiver::State::lane)
            arrived = promotion->receiver.tcp_left() + promotion->lane->readable();
        if (how != SHUT_RD) stop_sending();
        if (how != SHUT_WR) hurry_receiver();
        advance();
        notify(POLLOUT);
    }
    if (how == SHUT_WR) return 0;
    // Reads must not wait any more, and must still find what had arrived.
    block_until(base::never, [this] {
        const Promotion* promotion = refresh();
        return promotion != nullptr && promotion->receiver.state() != Receiver::State::returned
                   ? -EAGAIN
                   : 0;
    });
    if (arrived != 0) await_resend(arrived);
    const guest::Lock lock(mutex());
    if (closed()) return 0;
    Socket::shutdown(this->fd(), SHUT_RD);
    kernel_changed();
    wake();
    return 0;
}

// A resend comes in pieces. Once reading is shut, a gap between them would pass for EOF, and once
// writing is too, the next piece would reset the connection. Another thread may read them
// meanwhile.
void Stream::await_resend(std::size_t bytes) {
    const base::Time deadline = base::now() + std::chrono::milliseconds(250);
    for (; base::now() < deadline; base::nap(std::chrono::microseconds(50))) {
        const guest::Lock lock(mutex());
        kernel_changed();
        if (closed() || (kernel_events() & tcp::dead) != 0 ||
            tcp::unread(fd()) >= std::min(bytes, tcp::buffer_size(fd(), SO_RCVBUF) / 4)) {
            return;
        }
    }
}

int Stream::get_option(int fd, int level, int name, void* value, socklen_t* length) {
    if (level == SOL_SOCKET && managed() && value != nullptr && length != nullptr) {
        const guest::Lock lock(mutex());
        Promotion* promotion = refresh();
        if (name == SO_LINGER && promotion != nullptr && promotion->sender.saved_linger()) {
            return copy_option(*promotion->sender.saved_linger(), value, length);
        }
        if (name == SO_ERROR && pending_error_ != 0) {
            copy_option(std::exchange(pending_error_, 0), value, length);
            become_unmanaged();
            return 0;
        }
    }
    return Socket::get_option(fd, level, name, value, length);
}

[[gnu::hot]] int Stream::set_option(int fd, int level, int name, const void* value,
                                    socklen_t length) {
    if (BOOST_UNLIKELY(tcp::needs_kernel(level, name, value, length))) leave(Reason::socket_option);
    if (BOOST_UNLIKELY(level == SOL_SOCKET && name == SO_LINGER) && value != nullptr &&
        length >= sizeof(::linger)) {
        const guest::Lock lock(mutex());
        Promotion* promotion = with_lane();
        if (promotion == nullptr || !promotion->sender.saved_linger()) {
            return Socket::set_option(fd, level, name, value, length);
        }
        ::linger& saved = *promotion->sender.saved_linger();
        std::memcpy(&saved, value, sizeof saved);
        saved.l_onoff = saved.l_onoff != 0 ? 1 : 0;
        return 0;
    }
    const int result = Socket::set_option(fd, level, name, value, length);
    if (BOOST_UNLIKELY(result == 0 && level == RSPRELOAD_SOL))
        await_return_until(base::now() + std::chrono::milliseconds(200));
    if (BOOST_UNLIKELY(managed()) && result == 0 && level == SOL_SOCKET &&
        (name == SO_SNDBUF || name == SO_RCVBUF)) {
        const guest::Lock lock(mutex());
        if (Promotion* promotion = with_lane()) {
            promotion->lane->set_buffers(tcp::buffer_size(fd, SO_SNDBUF),
                                         tcp::buffer_size(fd, SO_RCVBUF));
        }
    }
    return result;
}

int Stream::ioctl(int fd, unsigned long request, void* argument) {
    const bool about_queue = request == SIOCINQ || request == SIOCOUTQ || request == SIOCOUTQNSD;
    if (!about_queue || !managed()) return Socket::ioctl(fd, request, argument);
    const guest::Lock lock(mutex());
    const Promotion* promotion = refresh();
    const int result = Socket::ioctl(fd, request, argument);
    if (result < 0 || promotion == nullptr) return result;
    int& count = *static_cast<int*>(argument);
    if (request != SIOCINQ) {
        if (promotion->sender.uses_tcp()) return 0;
        count += static_cast<int>(promotion->lane->undelivered(tcp::buffer_size(fd, SO_RCVBUF)));
        return 0;
    }
    const Receiver& receiver = promotion->receiver;
    if (receiver.state() == Receiver::State::resuming) count = 0;
    if (receiver.state() == Receiver::State::lane &&
        static_cast<std::uint64_t>(count) >= receiver.tcp_left()) {
        count = static_cast<int>(receiver.tcp_left() + promotion->lane->readable());
    }
    return 0;
}

}  // namespace rs::stream
