// The control calls as the kernel answers them, and the settings that waiting depends on.
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/time.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "core/guest/next.hpp"
#include "core/socket/socket.hpp"
#include "rspreload.h"

namespace rs {
namespace {

bool is_timeout(int level, int name) {
    return level == SOL_SOCKET && (name == SO_RCVTIMEO_OLD || name == SO_RCVTIMEO_NEW ||
                                   name == SO_SNDTIMEO_OLD || name == SO_SNDTIMEO_NEW);
}

base::Duration duration_of(const timeval& time) {
    return base::to_duration({time.tv_sec, time.tv_usec * 1000});
}

base::Duration timeout_of(int fd, int name) {
    timeval time{};
    sys::get_option(fd, SOL_SOCKET, name, time);
    return duration_of(time);
}

template <std::size_t size>
void copy_text(char (&target)[size], const char* text) {
    std::string_view(text).copy(target, size - 1);  // it starts as zeros
}

}  // namespace

int Socket::bind(int fd, const sockaddr* address, socklen_t length) {
    return guest::call_next(guest::next_calls.bind, SYS_bind, fd, address, length);
}

int Socket::listen(int fd, int backlog) {
    return guest::call_next(guest::next_calls.listen, SYS_listen, fd, backlog);
}

[[gnu::hot]] int Socket::connect(int fd, const sockaddr* address, socklen_t length) {
    return guest::call_next(guest::next_calls.connect, SYS_connect, fd, address, length);
}

[[gnu::hot]] Accepted Socket::accept(int fd, sockaddr* address, socklen_t* length, int flags) {
    if (flags == 0 && !guest::called_accept4)
        return {guest::call_next(guest::next_calls.accept, SYS_accept, fd, address, length), {}};
    return {guest::call_next(guest::next_calls.accept4, SYS_accept4, fd, address, length, flags),
            {}};
}

int Socket::shutdown(int fd, int how) {
    return sys::call_int(SYS_shutdown, fd, how);
}

int Socket::local_name(int fd, sockaddr* address, socklen_t* length) {
    return guest::call_next(guest::next_calls.getsockname, SYS_getsockname, fd, address, length);
}

[[gnu::hot]] int Socket::peer_name(int fd, sockaddr* address, socklen_t* length) {
    return guest::call_next(guest::next_calls.getpeername, SYS_getpeername, fd, address, length);
}

int Socket::get_option(int fd, int level, int name, void* value, socklen_t* length) {
    if (level == RSPRELOAD_SOL)
        return name == RSPRELOAD_INFO ? get_info(value, length) : -ENOPROTOOPT;
    const int result = guest::call_next(guest::next_calls.getsockopt, SYS_getsockopt, fd, level,
                                        name, value, length);
    if (level == SOL_SOCKET && name == SO_ERROR && managed()) {
        const guest::Lock lock(mutex());
        kernel_changed();
    }
    return result;
}

[[gnu::hot]] int Socket::set_option(int fd, int level, int name, const void* value,
                                    socklen_t length) {
    if (BOOST_UNLIKELY(level == RSPRELOAD_SOL)) {
        if (name != RSPRELOAD_RETURN) return -ENOPROTOOPT;
        evict(status::Reason::requested);
        return 0;
    }
    const int result = guest::call_next(guest::next_calls.setsockopt, SYS_setsockopt, fd, level,
                                        name, value, length);
    if (BOOST_UNLIKELY(result == 0 && is_timeout(level, name))) {
        timeval time{};
        std::memcpy(&time, value, sizeof time);
        // Only the kernel can tell another holder of it.
        if (time.tv_sec < 0 && has_kernel_path() && may_have_other_holders())
            leave(status::Reason::socket_option);
        const bool sends = name == SO_SNDTIMEO_OLD || name == SO_SNDTIMEO_NEW;
        const guest::Lock lock(mutex());
        timeouts_[static_cast<int>(sends ? Direction::send : Direction::receive)] =
            time.tv_sec < 0 ? no_waiting : duration_of(time);
        if (managed() || waiters_ != 0) read_blocking_mode();
    }
    return result;
}

int Socket::ioctl(int fd, unsigned long request, void* argument) {
    const int result = sys::call_int(SYS_ioctl, fd, request, argument);
    if (result == 0 && request == FIONBIO) {
        const guest::Lock lock(mutex());
        nonblocking_ = *static_cast<const int*>(argument) != 0;
    }
    return result;
}

[[gnu::hot]] void Socket::status_flags_changed(int flags) {
    const guest::Lock lock(mutex());
    nonblocking_ = (flags & O_NONBLOCK) != 0;
}

void Socket::read_blocking_mode() {
    nonblocking_ = (sys::call(SYS_fcntl, fd(), F_GETFL) & O_NONBLOCK) != 0;
    for (const auto& [direction, name] :
         {std::pair(Direction::send, SO_SNDTIMEO), {Direction::receive, SO_RCVTIMEO}}) {
        base::Duration& known = timeouts_[static_cast<int>(direction)];
        const base::Duration timeout = timeout_of(fd(), name);
        if (timeout != base::Duration::zero() || known != no_waiting) known = timeout;
    }
}

int Socket::get_info(void* value, socklen_t* length) {
    if (value == nullptr || length == nullptr) return -EFAULT;
    rspreload_info info{};
    {
        const guest::Lock lock(mutex());
        if (managed() && !closed_) ready(0);
        copy_text(info.send_path, name_of(status_->send_path));
        copy_text(info.receive_path, name_of(status_->receive_path));
        info.lane_bytes_sent = status_->lane_sent.get();
        info.lane_bytes_received = status_->lane_received.get();
        info.pauses = status_->pauses;
        const status::Reason reason = status_->reason;
        if (reason != status::Reason::none) copy_text(info.reason, name_of(reason));
        copy_text(info.explanation, text_of(reason));
        if (const status::Reason peers = peers_reason(reason); peers != status::Reason::none)
            copy_text(info.peer_reason, name_of(peers));
    }
    *length = std::min<socklen_t>(*length, sizeof info);
    std::memcpy(value, &info, *length);
    return 0;
}

}  // namespace rs
