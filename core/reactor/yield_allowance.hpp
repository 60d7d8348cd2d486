#pragma once

#include "core/base/clock.hpp"

namespace rs::reactor {

// A thread that yields may lose its processor for another program's whole time slice, where one
// that sleeps would be woken at once. This keeps such losses to a small share of the time.
class YieldAllowance {
public:
    [[nodiscard]] bool allows(base::Time time) const { return time >= repaid_at_; }

    void lost(base::Duration lost, base::Time time) {
        // A process that was stopped is not punished for all of that time.
        repaid_at_ = std::max(repaid_at_, time - savings) + std::min(lost, most_lost) * share;
    }

private:
    static constexpr int share = 50;  // one part in this many may be lost
    static constexpr base::Duration savings = std::chrono::milliseconds(400);
    static constexpr base::Duration most_lost = std::chrono::milliseconds(10);

    base::Time repaid_at_{};
};

}  // namespace rs::reactor
