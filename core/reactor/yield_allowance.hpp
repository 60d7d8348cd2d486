#pragma once

#include <algorithm>
#include <atomic>

#include "core/base/tuning.hpp"

namespace rs::reactor {

// A thread that yields may lose its CPU for another program's whole time slice, where one that
// sleeps would be woken at once. This keeps such losses to a small share of the waits, and of the
// time. Many threads share one, and a race between them only loses a count.
//
// One that yields also loses to those that sleep. So bans end at the multiples of their length, on
// a clock that all processes share, and they go back to yielding together.
class YieldAllowance {
public:
    // Call once in each wait that would yield.
    bool allows(base::Time time) {
        const base::Time end = ban_ends_.load(relaxed);
        if (end == base::Time{}) return true;
        const int owed = waits_owed_.load(relaxed);
        if (owed > 0) waits_owed_.store(owed - 1, relaxed);
        if (time < end) return false;
        ban_ends_.store(owed > 0 ? next_end(time) : base::Time{}, relaxed);
        return owed <= 0;
    }

    // Of a yield that began at `start`.
    void lost(base::Time start, base::Time time) {
        // Other threads' yields may have met the same slice.
        if (start < last_loss_.exchange(time, relaxed)) return;
        const int owed = waits_owed_.load(relaxed) + tuning::waits_for_lost_slice;
        waits_owed_.store(owed, relaxed);
        if (owed > 0) ban_ends_.store(next_end(time), relaxed);
    }

    // A yield has come back in good time.
    void kept() {
        const int owed = waits_owed_.load(relaxed);
        if (owed > -tuning::saved_slices * tuning::waits_for_lost_slice)
            waits_owed_.store(owed - 1, relaxed);
    }

private:
    static constexpr std::memory_order relaxed = std::memory_order_relaxed;

    static base::Time next_end(base::Time time) {
        return base::Time((time.time_since_epoch() / tuning::yield_ban + 1) * tuning::yield_ban);
    }

    std::atomic<int> waits_owed_{0};
    std::atomic<base::Time> ban_ends_{};
    std::atomic<base::Time> last_loss_{};
};

}  // namespace rs::reactor
