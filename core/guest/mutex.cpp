#include "core/guest/mutex.hpp"

#include "core/base/futex.hpp"

namespace rs::guest {

void Mutex::lock_contended() {
    // Most holders copy one message and leave.
    for (int round = 0; round < 200; ++round) {
        if (state_.load(std::memory_order_relaxed) == unlocked && take()) return;
        base::cpu_relax();
    }
    while (state_.exchange(contended, std::memory_order_acquire) != unlocked) {
        base::futex_wait(&state_, contended);
    }
}

void Mutex::wake_one() {
    base::futex_wake(&state_, 1);
}

}  // namespace rs::guest
