#pragma once

#include <algorithm>

#include "core/base/clock.hpp"

namespace rs::datagram {

// When something that has failed may be tried again.
template <int first_ms, int longest_ms>
class Backoff {
public:
    [[nodiscard]] bool due(base::Time now) const { return now >= next_; }
    [[nodiscard]] base::Time next() const { return next_; }

    // A mild failure, with a low `at_most_ms`, also forgets the waits that earlier ones built up.
    void failed(base::Time now, int at_most_ms = longest_ms) {
        wait_ms_ = std::min(wait_ms_, at_most_ms);
        next_ = now + std::chrono::milliseconds(wait_ms_);
        wait_ms_ = std::min(2 * wait_ms_, longest_ms);
    }
    void succeeded() { *this = {}; }

private:
    base::Time next_{};
    int wait_ms_ = first_ms;
};

}  // namespace rs::datagram
