#pragma once

#include "core/os/clock.hpp"

namespace rs::os {

// A thread that yields may lose its processor for another program's whole time slice, where one
// that sleeps would be woken at once. This keeps such losses to a small share of the time.
class YieldAllowance {
public:
    [[nodiscard]] bool allows(Time time) const { return time >= repaid_at_; }

    void lost(Duration lost, Time time) {
        // A process that was stopped is not punished for all of that time.
        repaid_at_ = std::max(repaid_at_, time - savings) + std::min(lost, most_lost) * share;
    }

private:
    static constexpr int share = 50;  // one part in this many may be lost
    static constexpr Duration savings = std::chrono::milliseconds(400);
    static constexpr Duration most_lost = std::chrono::milliseconds(10);

    Time repaid_at_{};
};

}  // namespace rs::os
