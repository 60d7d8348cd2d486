#pragma once

#include "core/base/on_jump.hpp"
#include "core/socket/socket.hpp"

namespace rs {

// A call that is in the kernel on an unmanaged socket. False if the socket is managed.
class KernelVisit {
public:
    KernelVisit() = default;
    ~KernelVisit() { end(); }
    KernelVisit(const KernelVisit&) = delete;
    KernelVisit& operator=(const KernelVisit&) = delete;

    bool begin(Socket& socket, Direction direction) {
        socket_ = socket.enter_kernel(direction) ? &socket : nullptr;
        direction_ = direction;
        return socket_ != nullptr;
    }
    void end() {
        if (socket_ != nullptr) std::exchange(socket_, nullptr)->leave_kernel(direction_);
    }
    explicit operator bool() const { return socket_ != nullptr; }

private:
    Socket* socket_ = nullptr;
    Direction direction_ = Direction::send;
};

// One that lasts for a scope, however that is left.
class ScopedVisit : public KernelVisit {
public:
    // A send that is restarted must not overtake a lane.
    ScopedVisit(Socket& socket, Direction direction)
        : on_jump_(*this, direction == Direction::receive) {
        begin(socket, direction);
    }

private:
    base::OnJump on_jump_;
};

}  // namespace rs
