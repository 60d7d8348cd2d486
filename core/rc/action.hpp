// What the protocol asks of the device, and its account of the send queue.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/rc/wire.hpp"

namespace rs::rc {

// Registered memory.
struct Buffer {
    std::byte* data = nullptr;
    std::size_t size = 0;
    std::uint32_t lkey = 0;
    std::uint32_t rkey = 0;

    [[nodiscard]] Buffer part(std::size_t offset, std::size_t length) const {
        return {data + offset, length, lkey, rkey};
    }
    [[nodiscard]] Slot as_slot() const {
        return {reinterpret_cast<std::uintptr_t>(data), rkey, static_cast<std::uint32_t>(size)};
    }
};

// An RDMA write, a message, or a write and then a message. With neither, it is a probe.
struct Action {
    Buffer source;
    std::uint64_t address = 0;
    std::uint32_t key = 0;
    std::optional<Message> message;
    bool signalled = false;
    std::uint64_t id = 0;  // to hand back when it completes; the top bit is clear
};

// Counts entries. An action's id holds the count and the ring offset that its completion proves,
// so nothing is stored for each one.
class SendQueue {
public:
    SendQueue() = default;
    SendQueue(std::uint32_t depth, bool iwarp) : depth_(depth), iwarp_(iwarp) {}

    [[nodiscard]] bool has_room_for_control() const { return room() >= 2; }
    // Data leaves a reserve, so that it never holds up a CREDIT.
    [[nodiscard]] bool has_room_for_data() const { return room() >= 2 + reserve; }
    // Whether a completion is on its way.
    [[nodiscard]] bool expects_completion() const { return signalled_ > completed_; }
    [[nodiscard]] bool empty() const { return completed_ == posted_; }
    [[nodiscard]] std::uint64_t posted() const { return posted_; }
    [[nodiscard]] std::uint64_t completed() const { return completed_; }

    void add(Action& action, std::uint64_t ring_offset) {
        posted_ += iwarp_ && action.message && action.source.size != 0 ? 2 : 1;
        if (posted_ - signalled_ >= std::min(depth_ / 4, 64U)) action.signalled = true;
        if (action.signalled) signalled_ = posted_;
        action.id = (posted_ & count_mask) << 32 | static_cast<std::uint32_t>(ring_offset);
    }
    // Returns the low 32 bits of the ring offset.
    std::uint32_t complete(std::uint64_t id) {
        completed_ += ((id >> 32) - completed_) & count_mask;
        return static_cast<std::uint32_t>(id);
    }

private:
    static constexpr std::uint32_t reserve = 4;
    static constexpr std::uint64_t count_mask = (1U << 24) - 1;

    [[nodiscard]] std::uint64_t room() const { return depth_ - (posted_ - completed_); }

    std::uint32_t depth_ = 0;
    bool iwarp_ = false;
    std::uint64_t posted_ = 0;
    std::uint64_t signalled_ = 0;
    std::uint64_t completed_ = 0;
};

}  // namespace rs::rc
