#pragma once

#include <linux/futex.h>

#include <climits>
#include <cstdint>

#include "core/base/clock.hpp"
#include "core/base/sys.hpp"

namespace rs::base {

enum class FutexScope : int { process = FUTEX_PRIVATE_FLAG, shared = 0 };

inline void futex_wait(const void* word, std::uint32_t expected, const timespec* timeout = nullptr,
                       FutexScope scope = FutexScope::process) {
    sys::call(SYS_futex, word, FUTEX_WAIT | static_cast<int>(scope), expected, timeout);
}

inline void futex_wake(const void* word, int count = INT_MAX,
                       FutexScope scope = FutexScope::process) {
    sys::call(SYS_futex, word, FUTEX_WAKE | static_cast<int>(scope), count);
}

inline void cpu_relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
}

inline void nap(Duration duration) {
    const timespec time = to_timespec(duration);
    sys::call(SYS_nanosleep, &time, nullptr);
}

}  // namespace rs::base
