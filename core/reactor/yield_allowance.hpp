#pragma once

#include <algorithm>
#include <atomic>

#include "core/base/tuning.hpp"

namespace rs::reactor {

// One that yields loses to those that sleep. So bans end at the multiples of their length, on a
// clock that all processes share, and they go back to yielding together.
inline base::Time end_of_ban(base::Time time) {
    return base::Time((time.time_since_epoch() / tuning::yield_ban + 1) * tuning::yield_ban);
}

// A thread that yields may lose its CPU for another program's whole time slice, where one that
// sleeps would be woken at once. This keeps such losses to a small share of the waits, and of the
// time. Many threads share one, and a race between them only loses a count.
class YieldAllowance {
public:
    // Call once in each wait that would yield.
    bool allows(base::Time time) {
        const base::Time end = ban_ends_.load(relaxed);
        if (end == base::Time{}) return true;
        const int owed = waits_owed_.load(relaxed);
        if (owed > 0) waits_owed_.store(owed - 1, relaxed);
        if (time < end) return false;
        ban_ends_.store(owed > 0 ? end_of_ban(time) : base::Time{}, relaxed);
        return owed <= 0;
    }

    // Whether a ban is waiting for such calls.
    [[nodiscard]] bool counts_waits() const { return waits_owed_.load(relaxed) > 0; }

    // Of a yield that began at `start`.
    void lost(base::Time start, base::Time time) {
        // Other threads' yields may have met the same slice.
        if (start < last_loss_.exchange(time, relaxed)) return;
        const int owed = waits_owed_.load(relaxed) + tuning::waits_for_lost_slice;
        waits_owed_.store(owed, relaxed);
        if (owed > 0) ban_ends_.store(end_of_ban(time), relaxed);
    }

    // A yield has come back in good time.
    void kept() {
        const int owed = waits_owed_.load(relaxed);
        if (owed > -tuning::saved_slices * tuning::waits_for_lost_slice)
            waits_owed_.store(owed - 1, relaxed);
    }

private:
    static constexpr std::memory_order relaxed = std::memory_order_relaxed;

    std::atomic<int> waits_owed_{0};
    std::atomic<base::Time> ban_ends_{};
    std::atomic<base::Time> last_loss_{};
};

// Whether one thread should stay awake beyond a short spin. It should not if its yields mostly
// end in a sleep, or it keeps a CPU that others want. Even a yield does that to another scheduling
// group, such as a session or container, until its own has had its share.
class WaitScore {
public:
    [[nodiscard]] bool allows(base::Time time) const { return time >= ban_ends_; }
    void paid() { vain_ = std::max(vain_ - 1, -tuning::saved_waits); }
    void wasted(base::Time time) {
        if (++vain_ < tuning::most_vain_waits) return;
        vain_ = 0;
        ban_ends_ = end_of_ban(time);
    }

private:
    int vain_ = 0;
    base::Time ban_ends_{};
};

}  // namespace rs::reactor
