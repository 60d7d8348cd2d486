#pragma once

#include <algorithm>
#include <atomic>

#include "core/base/tuning.hpp"

namespace rs::reactor {

// A thread that yields may lose its CPU for another program's whole time slice, where one that
// sleeps would be woken at once. This keeps such losses to a small share of the waits. A process's
// threads share one, and a race between them only loses a count.
class YieldAllowance {
public:
    // Call once in each wait that would yield.
    bool allows() {
        const std::uint32_t left = banned_.load(relaxed);
        if (left != 0) banned_.store(left - 1, relaxed);
        return left == 0;
    }

    void lost() {
        // Other threads' yields met the same slice.
        if (banned_.load(relaxed) != 0) return;
        const std::uint32_t ban = std::clamp(last_ban_.load(relaxed) * 4, tuning::least_yield_ban,
                                             tuning::longest_yield_ban);
        last_ban_.store(ban, relaxed);
        banned_.store(ban, relaxed);
    }

    // A yield has come back in good time. Bans are forgotten as such yields add up.
    void kept() {
        const std::uint32_t ban = last_ban_.load(relaxed);
        if (ban != 0) last_ban_.store(ban - 1 - ban / tuning::least_yield_ban, relaxed);
    }

private:
    static constexpr std::memory_order relaxed = std::memory_order_relaxed;

    std::atomic<std::uint32_t> banned_{0};
    std::atomic<std::uint32_t> last_ban_{0};
};

}  // namespace rs::reactor
