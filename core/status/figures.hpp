#pragma once

#include <atomic>
#include <cstdint>

#include "core/status/reason.hpp"

namespace rs::status {

// One writer at a time: the holder of the socket's lock.
class Counter {
public:
    void add(std::uint64_t amount) { value_.store(get() + amount, std::memory_order_relaxed); }
    void subtract(std::uint64_t amount) { value_.store(get() - amount, std::memory_order_relaxed); }
    [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

private:
    std::atomic<std::uint64_t> value_{0};
};

struct Figures {
    Counter lane_sent;
    Counter lane_received;
    Counter dropped;  // malformed datagrams
    std::atomic<Path> send_path{Path::kernel};
    std::atomic<Path> receive_path{Path::kernel};
    std::atomic<Reason> reason{Reason::below_threshold};
    std::atomic<std::uint32_t> pauses{0};

    [[nodiscard]] std::uint64_t lane_bytes() const { return lane_sent.get() + lane_received.get(); }
};

}  // namespace rs::status
