#pragma once

#include <atomic>
#include <cstdint>

#include "core/guest/thread.hpp"

namespace rs::guest {

// A futex lock. Holding it is a Critical section.
class Mutex {
public:
    constexpr Mutex() = default;

    BOOST_FORCEINLINE void lock() {
        Critical::enter();
        if (BOOST_UNLIKELY(!take())) lock_contended();
    }
    BOOST_FORCEINLINE void unlock() {
        if (BOOST_UNLIKELY(state_.exchange(unlocked, std::memory_order_release) == contended)) {
            wake_one();
        }
        Critical::leave();
    }
    [[nodiscard]] bool is_held() const { return state_ != unlocked; }
    // For a forked child, in which the thread that held the lock does not exist.
    void reset() { state_.store(unlocked, std::memory_order_relaxed); }

private:
    enum : std::uint32_t { unlocked, locked, contended };

    bool take() {
        std::uint32_t expected = unlocked;
        return state_.compare_exchange_strong(expected, locked, std::memory_order_acquire);
    }
    void lock_contended();
    void wake_one();

    std::atomic<std::uint32_t> state_{unlocked};
};

class Lock {
public:
    BOOST_FORCEINLINE explicit Lock(Mutex& mutex) : mutex_(mutex) { mutex_.lock(); }
    BOOST_FORCEINLINE ~Lock() noexcept(false) { mutex_.unlock(); }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

private:
    Mutex& mutex_;
};

}  // namespace rs::guest
