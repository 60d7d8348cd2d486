#include "core/os/mutex.hpp"

#include "core/os/futex.hpp"

namespace rs::os {

void Mutex::lock_contended() {
    // Most holders copy one message and leave.
    for (int round = 0; round < 200; ++round) {
        if (state_.load(std::memory_order_relaxed) == unlocked && take()) return;
        cpu_relax();
    }
    while (state_.exchange(contended, std::memory_order_acquire) != unlocked) {
        futex_wait(&state_, contended);
    }
}

void Mutex::wake_one() {
    futex_wake(&state_, 1);
}

}  // namespace rs::os
