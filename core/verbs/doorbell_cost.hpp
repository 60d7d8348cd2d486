#pragma once

#include "core/base/clock.hpp"

namespace rs::verbs {

// How long posting takes on a soft device. Its round trip is more work of the same kind for the
// same processors, so this also tells how long an answer is worth waiting for.
class DoorbellCost {
public:
    // Whether to time this doorbell.
    bool wants_sample() { return ++rung_ <= first_samples || rung_ % sample_interval == 0; }

    // Steps towards the median, because a doorbell may include a whole transfer or a preemption.
    void add(base::Duration sample) {
        typical_ += sample > typical_ ? typical_ / 4 : -typical_ / 5;
        typical_ = std::clamp(typical_, least, most);
    }

    [[nodiscard]] base::Duration patience() const { return typical_ * doorbells_per_wait; }

private:
    static constexpr unsigned first_samples = 32;
    static constexpr unsigned sample_interval = 16;
    static constexpr int doorbells_per_wait = 32;
    static constexpr base::Duration least = std::chrono::microseconds(1);
    static constexpr base::Duration most = std::chrono::microseconds(50);

    unsigned rung_ = 0;
    base::Duration typical_ = least;
};

}  // namespace rs::verbs
