#pragma once

#include "core/base/on_jump.hpp"
#include "core/socket/socket.hpp"

namespace rs {

// Keeps a socket open between the parts of one call, as the kernel does, if another thread closes
// it. Handlers may run meanwhile. For the stack only.
class Socket::Held {
public:
    struct Counted {};

    explicit Held(Socket& socket) : socket_(&socket) {
        const guest::Lock lock(socket.mutex());
        ++socket.waiters_;
        epoch_ = guest::fork_epoch;
    }
    // For a call that has counted itself already.
    Held(Socket& socket, Counted /*tag*/) : socket_(&socket), epoch_(guest::fork_epoch) {}
    ~Held() noexcept(false) { end(); }
    Held(const Held&) = delete;
    Held& operator=(const Held&) = delete;

    // With no lock held. A child that a handler has forked counts no calls.
    void end() {
        if (std::exchange(epoch_, std::nullopt) != guest::fork_epoch.load()) return;
        const guest::Lock lock(socket_->mutex());
        socket_->end_waiting();
    }

private:
    Socket* socket_;
    std::optional<std::uint32_t> epoch_;
    base::OnJump on_jump_{*this};
};

}  // namespace rs
