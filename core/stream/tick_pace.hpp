#pragma once

#include <cstdint>
#include <utility>

#include "core/base/tuning.hpp"
#include "core/stream/handover.hpp"

namespace rs::stream {

// How soon a lane's backlog is looked at again. Each look may wake the service thread, which a
// server with a process for each connection pays for in every one of them.
class TickPace {
public:
    enum class Next : std::uint8_t { quick, trusting, slow, after_write };

    // At each tick, with the lane's totals.
    Next after(const event::Ticked& ticked, std::uint64_t written, std::uint64_t sends) {
        const bool wrote = std::exchange(written_, written) != written;
        const bool moved = std::exchange(taken_, ticked.taken) != ticked.taken;
        const std::uint64_t most_sends =
            1 + (ticked.time - std::exchange(time_, ticked.time)) / tuning::sparse_gap;
        const bool is_sparse = sends - std::exchange(sends_, sends) <= most_sends;
        if (ticked.backlog && !moved) distrust();
        if (!moved) moving_ticks_ = 0;
        if (moved) {
            ++moving_ticks_;
            sparse_ticks_ = is_sparse ? sparse_ticks_ + 1 : 0;
        }
        if (ticked.backlog) return Next::quick;
        if (!wrote) return Next::after_write;
        if (is_slow()) return Next::slow;
        return moving_ticks_ >= tuning::ticks_to_trust ? Next::trusting : Next::quick;
    }
    [[nodiscard]] bool is_slow() const { return sparse_ticks_ >= tuning::sparse_ticks_to_trust; }
    // Returns whether the next tick may be far off.
    bool distrust() {
        const bool had_trust = is_slow() || moving_ticks_ >= tuning::ticks_to_trust;
        moving_ticks_ = sparse_ticks_ = 0;
        return had_trust;
    }

private:
    base::Time time_{};
    std::uint64_t written_ = 0;
    std::uint64_t taken_ = 0;
    std::uint64_t sends_ = 0;
    unsigned moving_ticks_ = 0;  // in a row
    unsigned sparse_ticks_ = 0;  // in a row, of those at which the reader had moved
};

}  // namespace rs::stream
