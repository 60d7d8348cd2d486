#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>

namespace rs::base {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Time = Clock::time_point;

inline constexpr Time never = Time::max();

using ClockCall = int (*)(clockid_t, timespec*) noexcept;
// The preloaded library sets it to libc's own, which no other library can fake.
inline constinit std::atomic<ClockCall> read_clock{clock_gettime};

inline Time now(clockid_t clock = CLOCK_MONOTONIC) {
    timespec time;
    read_clock.load(std::memory_order_relaxed)(clock, &time);
    return Time(std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec));
}

inline timespec to_timespec(Duration duration) {
    const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(duration);
    return {seconds.count(), (duration - seconds).count()};
}

inline timespec time_left(Time deadline) {
    return to_timespec(std::max(deadline - now(), Duration::zero()));
}

inline bool is_valid(const timespec& time) {
    return time.tv_sec >= 0 && time.tv_nsec >= 0 && time.tv_nsec < std::nano::den;
}

// Saturates at about a century, so that adding the result to now() cannot overflow.
inline Duration to_duration(const timespec& time) {
    constexpr std::time_t century = 100L * 365 * 24 * 3600;
    return std::chrono::seconds(time.tv_sec < century ? time.tv_sec : century) +
           std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace rs::base
