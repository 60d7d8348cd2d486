#pragma once

#include "core/base/clock.hpp"

namespace rs::datagram {

// Chooses the datagrams that go through the kernel although UD could carry them. They show that the
// kernel's path still leads to the same socket, and keep its firewall state alive.
class Probe {
public:
    // Call for each datagram that UD could carry.
    bool due(base::Time now) {
        using namespace std::chrono_literals;
        // Within a burst it could overtake, or be overtaken, so it waits a while for a pause.
        const bool pause = now - last_datagram_ >= 200us;
        last_datagram_ = now;
        return now - last_probe_ >= (pause ? 500ms : 1000ms);
    }
    // Call for each datagram that the kernel has taken.
    void sent(base::Time now) { last_probe_ = now; }

private:
    base::Time last_probe_{};
    base::Time last_datagram_{};
};

}  // namespace rs::datagram
