// The receiving half: which buffers the peer may fill, and what is in them.
//
// The window is one piece of memory, published a part at a time. When it is replaced, the old
// one's parts stay in the queue until they have been filled and read, or recalled.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/rc/action.hpp"
#include "core/socket/lane.hpp"

namespace rs::rc {

class Inbound {
public:
    static constexpr unsigned max_unfilled = 4;

    void set_window(const Buffer& window, unsigned parts);
    [[nodiscard]] const Buffer& window() const { return window_; }
    // Whether the peer may still write to `memory`, or it has bytes to read.
    [[nodiscard]] bool uses(const std::byte* memory, std::size_t size) const;

    // The next buffer for the peer, if one is free and it holds fewer than `slots`.
    std::optional<Slot> publish(unsigned slots);
    // False only if publish() has already failed, and nothing has changed since.
    [[nodiscard]] bool may_publish() const { return failed_at_ != state(); }
    // False if the count is 0 or more than the buffer being filled has left.
    [[nodiscard]] bool on_data(std::uint32_t count);
    // The peer has given up the space that it had not filled.
    void drop_unfilled();
    // Whether the peer has nowhere to write.
    [[nodiscard]] bool starved() const { return filling_ == end_; }

    [[nodiscard]] std::size_t readable() const {
        return limit_ > consumed_ ? std::min(received_, limit_) - consumed_ : 0;
    }
    std::size_t read(Cursor& data, ReadMode mode, std::size_t skip);
    [[nodiscard]] std::uint64_t received() const { return received_; }
    [[nodiscard]] std::uint64_t consumed() const { return consumed_; }
    // Bytes past `offset` are thrown away as they come.
    void end_at(std::uint64_t offset);
    // Ends that. What was thrown away counts as consumed.
    void resume();

private:
    struct Part {
        std::byte* data;
        std::uint32_t size;
        std::uint32_t filled;
    };

    Part& at(unsigned index) { return parts_[index % parts_.size()]; }
    // All but the window that publish() depends on. Its three terms only grow, until a recall.
    [[nodiscard]] std::uint64_t state() const { return std::uint64_t{reading_} + filling_ + end_; }
    void free_bytes(std::size_t count);
    void discard_excess();

    Buffer window_;
    std::uint32_t part_size_ = 0;
    std::size_t next_offset_ = 0;

    std::array<Part, 16> parts_{};
    unsigned reading_ = 0;
    unsigned filling_ = 0;
    unsigned end_ = 0;
    std::uint32_t read_offset_ = 0;
    std::uint64_t failed_at_ = UINT64_MAX;

    std::uint64_t received_ = 0;
    std::uint64_t consumed_ = 0;
    std::uint64_t freed_ = 0;  // consumed or thrown away
    std::uint64_t limit_ = UINT64_MAX;
};

}  // namespace rs::rc
