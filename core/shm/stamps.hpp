#pragma once

#include <array>
#include <optional>

#include "core/base/clock.hpp"
#include "core/shm/layout.hpp"

namespace rs::shm {

// Epoll reports sockets in the order in which they became ready, so a writer notes when it writes.
// A stamp is the low bits of a write's offset and of the time. It shares a cache line with the
// writer's offset, so neither end misses for it.
class Stamps {
public:
    // Whether add() could replace the stamp of a write that is unread, by `consumed`.
    [[nodiscard]] bool is_full(std::uint64_t consumed) const { return ends_[next_] > consumed; }
    // A peer that has answered has most likely read everything, and asking would cost a miss.
    void peer_answered() { ends_ = {}; }
    void add(Pipe& pipe, std::uint64_t offset, base::Time time) {
        pipe.stamps[next_].store(ticks(time) << offset_bits | (offset & offset_mask), relaxed);
        ends_[next_] = offset + 1;
        next_ = (next_ + 1) % ends_.size();
    }

    // When the first unread write that has a stamp was made.
    [[nodiscard]] std::optional<base::Time> first(const Pipe& pipe, std::uint64_t consumed,
                                                  std::uint64_t unread, base::Time time) const {
        std::optional<base::Time> found;
        for (const std::atomic<std::uint64_t>& word : pipe.stamps) {
            const std::uint64_t stamp = word.load(relaxed);
            if (stamp == 0 || ahead(stamp, consumed) >= unread) continue;
            unread = ahead(stamp, consumed);
            const auto age =
                static_cast<std::int64_t>((ticks(time) << offset_bits) - (stamp & ~offset_mask));
            found = time - (age >> offset_bits) * tick;
        }
        return found;
    }

private:
    static constexpr std::memory_order relaxed = std::memory_order_relaxed;
    static constexpr unsigned offset_bits = 24;
    static constexpr std::uint64_t offset_mask = (1U << offset_bits) - 1;
    // The clock's bits then span hours.
    static constexpr base::Duration tick{16};
    static_assert(spill_size <= offset_mask);

    // Time namespaces shift the monotonic clock, and the wall clock may be set. So each end adds
    // the difference as it was when the lane began, which the coarse clocks give exactly.
    static base::Duration to_wall_clock() {
        for (;;) {
            const base::Time before = base::now(CLOCK_MONOTONIC_COARSE);
            const base::Time wall = base::now(CLOCK_REALTIME_COARSE);
            if (base::now(CLOCK_MONOTONIC_COARSE) == before) return wall - before;
        }
    }
    [[nodiscard]] std::uint64_t ticks(base::Time time) const {
        return (time + shift_).time_since_epoch() / tick;
    }
    static std::uint64_t ahead(std::uint64_t stamp, std::uint64_t consumed) {
        return (stamp - consumed) & offset_mask;
    }

    std::array<std::uint64_t, std::extent_v<decltype(Pipe::stamps)>> ends_{};
    unsigned next_ = 0;
    base::Duration shift_ = to_wall_clock();
};

}  // namespace rs::shm
