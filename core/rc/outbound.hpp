// The sending half: a ring of written bytes, and the peer's buffers that they go to.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "core/rc/action.hpp"
#include "core/socket/cursor.hpp"

namespace rs::rc {

// Offsets count the bytes that have passed through it: released <= completed <= posted <= written.
class SendRing {
public:
    // Its size is a power of two that holds the bytes in use, which are copied to it.
    void set_memory(const Buffer& memory);
    [[nodiscard]] const Buffer& memory() const { return memory_; }
    // Whether the device may still be reading an earlier memory.
    [[nodiscard]] bool uses_old_memory() const { return completed_ < moved_at_; }
    // From now on bytes stay until release_to(), as well as until they have completed.
    void retain() { retained_from_ = 0; }
    void release_to(std::uint64_t offset) { retained_from_ = offset; }

    [[nodiscard]] std::size_t used() const { return written_ - released(); }
    [[nodiscard]] std::size_t room() const { return memory_.size - used(); }
    void write(Cursor& data, std::size_t count);
    [[nodiscard]] std::size_t unsent() const { return written_ - posted_; }
    void drop_unsent() { written_ = posted_; }
    // Counts as posted up to `limit` contiguous unsent bytes.
    Buffer take(std::size_t limit);
    void complete(std::uint32_t low_bits) {
        completed_ += static_cast<std::uint32_t>(low_bits - completed_);
    }
    // Contiguous bytes from `offset` on.
    [[nodiscard]] Buffer from(std::uint64_t offset) const;

    [[nodiscard]] std::uint64_t written() const { return written_; }
    [[nodiscard]] std::uint64_t posted() const { return posted_; }
    [[nodiscard]] std::uint64_t completed() const { return completed_; }

private:
    [[nodiscard]] std::uint64_t released() const { return std::min(completed_, retained_from_); }

    Buffer memory_;
    std::uint64_t written_ = 0;
    std::uint64_t posted_ = 0;
    std::uint64_t completed_ = 0;
    std::uint64_t retained_from_ = UINT64_MAX;
    std::uint64_t moved_at_ = 0;
};

// The peer's buffers. They are copied out of the table, which the peer can write at any time.
class Targets {
public:
    static constexpr unsigned slots = 4;

    void open(Slot* table, const Slot& first);
    // Takes the next slot. False if it is invalid, or one too many.
    [[nodiscard]] bool take();
    // The same for all that have been published, for a peer that does not say which those are.
    [[nodiscard]] bool collect();
    // Gives them all up. Publishing starts again at slot 0.
    void drop();

    [[nodiscard]] std::uint64_t space() const { return space_; }
    // Only while space() is not 0.
    [[nodiscard]] const Slot& current() const { return queue_[first_ % slots]; }
    void use(std::uint32_t count);

private:
    Slot* table_ = nullptr;
    std::array<Slot, slots> queue_{};
    unsigned first_ = 0;
    unsigned end_ = 0;
    std::uint64_t space_ = 0;
};

// Decides when small writes wait to share a message. They wait only for a completion that is
// already on its way, and only once a run of them has gone out with no answer from the peer.
class Gatherer {
public:
    [[nodiscard]] bool holds(std::size_t unsent, const SendQueue& queue) const {
        return run_ >= run_length && unsent < worth_sending && queue.expects_completion();
    }
    // Returns whether the message must be signalled.
    bool on_data_posted(std::size_t count, const SendQueue& queue) {
        if (count >= worth_sending) return false;
        if (run_ < run_length) ++run_;
        return run_ == run_length && !queue.expects_completion();
    }
    // One that finds nothing gathered may only mean that the writer was off its processor.
    void on_completion(std::size_t unsent) {
        if (std::exchange(found_nothing_, unsent == 0) && unsent == 0) run_ = 0;
    }
    void on_answer() { run_ = 0; }

private:
    static constexpr unsigned run_length = 8;
    static constexpr std::size_t worth_sending = 32768;

    unsigned run_ = 0;
    bool found_nothing_ = false;
};

}  // namespace rs::rc
