#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/base/tuning.hpp"

namespace rs::stream {

// Counts a connection's traffic on the kernel, and says when a lane is worth looking for.
//
// Both ends see the same bytes, and often the same calls. Each limit only ever doubles, so that the
// two reach theirs at the same moments. Counting takes no lock, and may lose a call.
class Threshold {
public:
    using Limits = tuning::Traffic;

    // Whether a limit has been reached.
    bool count(std::size_t bytes) {
        calls_.store(calls_.load(relaxed) + 1, relaxed);
        bytes_.store(bytes_.load(relaxed) + bytes, relaxed);
        return reached();
    }
    [[nodiscard]] bool reached() const {
        return calls_.load(relaxed) >= next_calls_.load(relaxed) ||
               bytes_.load(relaxed) >= next_bytes_.load(relaxed);
    }
    [[nodiscard]] Limits traffic() const { return {calls_.load(relaxed), bytes_.load(relaxed)}; }

    [[nodiscard]] Limits next() const {
        return {next_calls_.load(relaxed), next_bytes_.load(relaxed)};
    }

    [[gnu::hot]] void set(Limits limits) {
        next_calls_.store(std::min<std::uint64_t>(limits.calls, ~0U), relaxed);
        next_bytes_.store(limits.bytes, relaxed);
    }
    void restart(Limits first) {
        calls_.store(0, relaxed);
        bytes_.store(0, relaxed);
        set(first);
    }
    // Waits for the next doubling of `first`.
    void back_off(Limits first) { set({above(first.calls, calls_), above(first.bytes, bytes_)}); }
    void look_also_at_doublings_of(Limits first) {
        set({std::min(next().calls, above(first.calls, calls_)),
             std::min(next().bytes, above(first.bytes, bytes_))});
    }
    void retry_soon() { set({calls_ + 16, bytes_ + (256 << 10)}); }
    void suspend() { set({~0ULL, ~0ULL}); }

private:
    static constexpr std::memory_order relaxed = std::memory_order_relaxed;

    static std::uint64_t above(std::uint64_t limit, std::uint64_t count) {
        for (limit = std::max<std::uint64_t>(limit, 1); limit <= count;) limit *= 2;
        return limit;
    }

    std::atomic<std::uint64_t> bytes_{0};
    std::atomic<std::uint64_t> next_bytes_{0};
    // To wrap round only costs one look more.
    std::atomic<std::uint32_t> calls_{0};
    std::atomic<std::uint32_t> next_calls_{0};
};

}  // namespace rs::stream
