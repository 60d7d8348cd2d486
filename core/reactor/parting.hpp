// Moves a waiter off the CPU that it shares with its peer.
//
// There the two pay two switches for each request, where on two CPUs they would pay none. TCP's
// wake-ups draw them together, and a busy machine's scheduler has no reason to part them.
#pragma once

#include <algorithm>
#include <bit>

#include "core/base/tuning.hpp"

namespace rs::reactor {

// When one thread should try it.
class PartingPace {
public:
    void wait_begins(base::Time time) {
        slow_turns_ = slow_turns_ << 1 | (time >= quick_until_ ? 1 : 0);
    }
    void wait_ends(base::Time time, bool slept) {
        quick_until_ = time + (slept ? tuning::quick_turn_after_sleep : tuning::quick_turn);
    }
    [[nodiscard]] bool is_quick() const {
        return std::popcount(slow_turns_) <= tuning::most_slow_turns;
    }

    void waited_together(base::Duration time) {
        score_ = time < tuning::quick_wait ? score_ + 1
                                           : score_ - std::min(score_, tuning::slow_wait_weight);
    }
    void waited_apart(bool spin_answered) {
        score_ = 0;
        if (spin_answered && ++spins_ == tuning::spins_worth_parting) vain_tries_ = 0;
    }

    // Before a wait on the peer's CPU.
    bool is_due(base::Time time) {
        if (score_ < tuning::waits_to_part << vain_tries_ ||
            time.time_since_epoch().count() % tuning::parting_odds != 0) {
            return false;
        }
        score_ = spins_ = 0;
        vain_tries_ = std::min(vain_tries_ + 1, tuning::most_vain_partings);
        return true;
    }

private:
    base::Time quick_until_{};
    std::uint32_t slow_turns_ = 0;  // a bit for each of the last 32
    unsigned score_ = 0;
    unsigned spins_ = 0;
    unsigned vain_tries_ = 0;
};

// Sleeps, with no lock held, until the service thread has woken the caller on another CPU of its
// package, or briefly. A thread that is kept to certain CPUs stays where it is.
void leave_this_cpu(base::Time deadline);

}  // namespace rs::reactor
