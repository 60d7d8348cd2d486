#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "core/base/clock.hpp"

namespace rs::shm {

// Whether large writes go through the writer's cache or past it. Between cores that share a cache
// the first is usually faster; between dies or sockets it can be several times slower. Threads
// move, and a guest cannot see where its CPUs are, so the writer times both ways now and then.
class StoreChoice {
public:
    // Smaller pieces always go through the cache.
    static constexpr std::size_t least_piece = 16 << 10;
    // In pieces. A period begins with a trial of each way, whose first pieces are not timed.
    static constexpr unsigned period = 4096;
    static constexpr unsigned warm_up = 8;
    static constexpr unsigned timed_pieces = 15;
    static constexpr unsigned trial = warm_up + timed_pieces;

    // These two are about the next piece.
    [[nodiscard]] bool past_cache() const { return step_ < 2 * trial ? step_ >= trial : chosen_; }
    [[nodiscard]] bool timed() const { return step_ < 2 * trial && step_ % trial >= warm_up; }

    // `time` includes any wait for the reader, so that its cost counts too.
    void on_piece(std::size_t size, base::Duration time) {
        if (timed()) {
            costs_[step_ % trial - warm_up] =
                static_cast<float>(time.count()) / static_cast<float>(size);
        }
        step_ = (step_ + 1) % period;
        if (step_ == trial) cached_cost_ = median();
        // Going past the cache spends memory bandwidth, so it has to win clearly.
        if (step_ == 2 * trial) chosen_ = median() * 1.25F < cached_cost_;
    }

private:
    float median() {
        std::ranges::nth_element(costs_, costs_.begin() + timed_pieces / 2);
        return costs_[timed_pieces / 2];
    }

    unsigned step_ = 0;
    bool chosen_ = false;
    float cached_cost_ = 0;
    std::array<float, timed_pieces> costs_{};
};

}  // namespace rs::shm
