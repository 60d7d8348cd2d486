#pragma once

#include <linux/futex.h>

#include <climits>
#include <cstdint>

#include "core/os/clock.hpp"
#include "core/os/sys.hpp"

namespace rs::os {

enum class FutexScope : int { process = FUTEX_PRIVATE_FLAG, shared = 0 };

inline void futex_wait(const void* word, std::uint32_t expected, const timespec* timeout = nullptr,
                       FutexScope scope = FutexScope::process) {
    sys::call(SYS_futex, word, FUTEX_WAIT | static_cast<int>(scope), expected, timeout);
}

inline void futex_wake(const void* word, int count = INT_MAX,
                       FutexScope scope = FutexScope::process) {
    sys::call(SYS_futex, word, FUTEX_WAKE | static_cast<int>(scope), count);
}

inline void nap(Duration duration) {
    const timespec time = to_timespec(duration);
    sys::call(SYS_nanosleep, &time, nullptr);
}

}  // namespace rs::os
