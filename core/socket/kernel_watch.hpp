#pragma once

#include <sys/epoll.h>

#include "core/base/sys.hpp"
#include "core/reactor/service.hpp"
#include "core/socket/socket.hpp"

namespace rs {

// Follows a managed socket's kernel socket, and remembers its poll bits between events.
class Socket::KernelWatch : public base::RefCounted {
public:
    explicit KernelWatch(Socket& socket) : socket_(&socket) {}

    int start() {
        constexpr std::uint32_t everything = EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP | EPOLLET;
        stale_ = true;
        return watch_.start(socket_->fd(), everything, reactor::Watch::Queue::inbox);
    }
    void stop() { watch_.stop(); }
    void invalidate() { stale_.store(true, std::memory_order_relaxed); }

    std::uint32_t events() {
        if (BOOST_UNLIKELY(stale_.load(std::memory_order_relaxed)) && stale_.exchange(false)) {
            events_ = ask(socket_->fd());
        }
        return events_;
    }

    static std::uint32_t ask(int fd) {
        return sys::events_now(
            fd, POLLIN | POLLRDNORM | POLLOUT | POLLWRNORM | POLLWRBAND | POLLPRI | POLLRDHUP);
    }

private:
    base::Ref<Socket> socket_;
    reactor::Watch watch_{*this, [this](std::uint32_t events) {
                              stale_ = true;
                              socket_->on_kernel_event(events);
                          }};
    std::atomic<bool> stale_{true};
    std::uint32_t events_ = 0;
};

}  // namespace rs
