#pragma once

#include <algorithm>
#include <atomic>

#include "core/base/clock.hpp"

namespace rs::verbs {

// How long posting takes on a soft device. Its round trip is more work of the same kind for the
// same processors, so this also tells how long an answer is worth waiting for. Threads may lose
// each other's samples.
class DoorbellCost {
public:
    // Whether to time this doorbell.
    bool wants_sample() {
        const unsigned rung = std::atomic_ref(rung_).fetch_add(1, std::memory_order_relaxed);
        return rung < first_samples || rung % sample_interval == 0;
    }

    // Steps towards the median, because a doorbell may include a whole transfer or a preemption.
    void add(base::Duration sample) {
        const base::Duration typical = std::atomic_ref(typical_);
        std::atomic_ref(typical_).store(
            std::clamp(typical + (sample > typical ? typical / 4 : -typical / 5), least, most));
    }

    [[nodiscard]] base::Duration patience() const {
        return std::atomic_ref(typical_).load() * doorbells_per_wait;
    }

private:
    static constexpr unsigned first_samples = 32;
    static constexpr unsigned sample_interval = 16;
    static constexpr int doorbells_per_wait = 32;
    static constexpr base::Duration least = std::chrono::microseconds(1);
    static constexpr base::Duration most = std::chrono::microseconds(50);

    unsigned rung_ = 0;
    // From above, or the device's own work on the first messages would pass for a busy program's.
    mutable base::Duration typical_ = most;
};

}  // namespace rs::verbs
