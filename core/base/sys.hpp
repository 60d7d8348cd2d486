// Raw system calls, for the library's own use. They reach no hook, leave errno alone, are not
// cancellation points, and return -errno: the error convention everywhere below preload/.
#pragma once

#include <poll.h>
#include <sys/resource.h>
#include <sys/types.h>

#include <boost/config.hpp>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <type_traits>

#include "core/base/linux.hpp"

#ifdef __has_feature
#if __has_feature(thread_sanitizer)
#include <sanitizer/tsan_interface.h>
#define RS_THREAD_SANITIZER
#endif
#endif

namespace rs::sys {

#if defined(__x86_64__)
inline long invoke(long number, long a = 0, long b = 0, long c = 0, long d = 0, long e = 0,
                   long f = 0) {
    register long r10 asm("r10") = d;
    register long r8 asm("r8") = e;
    register long r9 asm("r9") = f;
    asm volatile("syscall"
                 : "+a"(number)
                 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                 : "rcx", "r11", "memory");
    return number;
}
#elif defined(__aarch64__)
inline long invoke(long number, long a = 0, long b = 0, long c = 0, long d = 0, long e = 0,
                   long f = 0) {
    register long x8 asm("x8") = number;
    register long x0 asm("x0") = a;
    register long x1 asm("x1") = b;
    register long x2 asm("x2") = c;
    register long x3 asm("x3") = d;
    register long x4 asm("x4") = e;
    register long x5 asm("x5") = f;
    asm volatile("svc 0"
                 : "+r"(x0)
                 : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                 : "memory");
    return x0;
}
#else
#error "rspreload supports x86-64 and aarch64"
#endif

template <typename T>
long to_word(T value) {
    if constexpr (std::is_null_pointer_v<T>) {
        return 0;
    } else if constexpr (std::is_pointer_v<T>) {
        return reinterpret_cast<long>(value);
    } else {
        return static_cast<long>(value);
    }
}

template <typename... Args>
long call(long number, Args... args) {
#ifdef RS_THREAD_SANITIZER
    // It cannot see that the kernel orders the end of a mapping before the reuse of its address.
    if (number == SYS_munmap) __tsan_release(reinterpret_cast<void*>(&invoke));
    const long result = invoke(number, to_word(args)...);
    if (number == SYS_mmap) __tsan_acquire(reinterpret_cast<void*>(&invoke));
    return result;
#else
    return invoke(number, to_word(args)...);
#endif
}

// The same as a cancellation point, for a call that waits on the program's behalf.
long invoke_cancellable(long number, long a = 0, long b = 0, long c = 0, long d = 0, long e = 0,
                        long f = 0);

template <typename... Args>
long cancellable(long number, Args... args) {
    return invoke_cancellable(number, to_word(args)...);
}

// For calls whose result is a descriptor or a status.
template <typename... Args>
int call_int(long number, Args... args) {
    return static_cast<int>(call(number, args...));
}

template <typename T>
int get_option(int fd, int level, int name, T& value) {
    unsigned length = sizeof value;
    return call_int(SYS_getsockopt, fd, level, name, &value, &length);
}

template <typename T>
int set_option(int fd, int level, int name, const T& value) {
    return call_int(SYS_setsockopt, fd, level, name, &value, sizeof value);
}

// Zeros if a seccomp filter refuses.
inline rlimit limit(int resource) {
    rlimit result{};
    call(SYS_prlimit64, 0, resource, nullptr, &result);
    return result;
}

// The poll bits of one descriptor, without waiting.
inline std::uint32_t events_now(int fd, short wanted) {
    pollfd entry{fd, wanted, 0};
    const timespec at_once{};
    while (call(SYS_ppoll, &entry, 1, &at_once, nullptr, 0) == -EINTR) {
    }
    return static_cast<std::uint16_t>(entry.revents);
}

// Turns libc's -1 and errno into -errno.
template <typename T>
T from_libc(T result) {
    return BOOST_UNLIKELY(result < 0) ? -errno : result;
}

}  // namespace rs::sys
