#pragma once

#include "core/reactor/sleeper.hpp"
#include "core/socket/socket.hpp"

namespace rs {

// Wakes a sleeping thread when one socket changes.
class SleeperWatcher final : public Watcher {
public:
    SleeperWatcher() = default;
    ~SleeperWatcher() { stop(); }
    SleeperWatcher(const SleeperWatcher&) = delete;
    SleeperWatcher& operator=(const SleeperWatcher&) = delete;

    void start(Socket& socket, reactor::Sleeper& sleeper) {
        if (socket_ != nullptr) return;
        socket_ = &socket;
        sleeper_ = &sleeper;
        socket.add_watcher(*this);
    }
    void stop() {
        if (socket_ != nullptr) std::exchange(socket_, nullptr)->remove_watcher(*this);
    }
    void wake() override { sleeper_->wake(); }

private:
    Socket* socket_ = nullptr;
    reactor::Sleeper* sleeper_ = nullptr;
};

}  // namespace rs
