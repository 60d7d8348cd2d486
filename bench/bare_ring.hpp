// The least that two processes can do to exchange messages: one slot each way in shared memory.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>

namespace rs::bench {

// One direction, with at most one message in it.
class BareRing {
public:
    static constexpr std::size_t message_size = 64;
    enum class Waits : std::uint8_t { by_futex, by_spinning };

    void put(const char* message) {
        std::memcpy(slot_, message, message_size);
        if (state_.exchange(full) == sleeping) syscall(SYS_futex, &state_, FUTEX_WAKE, 1);
    }

    void take(char* message, Waits waits) {
        for (int round = 0; state_ != full; ++round) {
            if (waits == Waits::by_spinning) continue;
            std::uint32_t seen = empty;
            if (round < yields) {
                sched_yield();
            } else if (state_.compare_exchange_strong(seen, sleeping) || seen == sleeping) {
                syscall(SYS_futex, &state_, FUTEX_WAIT, sleeping, nullptr);
            }
        }
        std::memcpy(message, slot_, message_size);
        state_.store(empty, std::memory_order_release);
    }

private:
    enum : std::uint32_t { empty, full, sleeping };
    static constexpr int yields = 4;

    alignas(128) std::atomic<std::uint32_t> state_{empty};
    char slot_[message_size]{};
};

}  // namespace rs::bench
