#pragma once

#include <optional>

#include "core/ud/queue_pair.hpp"

namespace rs::datagram {

// The datagrams that have come by UD, and their turns with those in the kernel's queue.
//
// The two queues share no clock. What was here when the kernel's first showed goes first, unless
// its sender says that it sent some through the kernel before it. Those may still be on their way,
// so it waits for them, briefly.
class Inbox {
public:
    enum class Turn : std::uint8_t { nobody, kernel, lane };

    static constexpr auto longest_hold = std::chrono::milliseconds(1);
    // One that has waited this long for those in the kernel's queue is recalled.
    static constexpr auto longest_wait = std::chrono::milliseconds(300);

    // `message.kernel_before` of its source's datagrams are to be read from the kernel before it.
    void push(ud::Message& message);
    [[nodiscard]] bool empty() const { return size_ == 0; }
    [[nodiscard]] std::size_t size() const { return size_; }
    ud::Message& front() { return *messages_.front(); }
    // Whether front() waits for the kernel, which turn() must then know about exactly.
    [[nodiscard]] bool waits() { return !empty() && front().kernel_before != 0; }

    // After so many of other sources' datagrams, one that front() waits for must have been dropped.
    void set_kernel_capacity(unsigned count) { kernel_capacity_ = std::max(count, longest_streak); }

    Turn turn(bool kernel_readable);
    // The program has peeked, so the turn must not change until it reads.
    void pin(Turn turn) { pinned_ = turn; }
    [[nodiscard]] Turn pinned() const { return pinned_; }
    // The kernel had nothing after all.
    void kernel_empty() {
        if (pinned_ == Turn::kernel) pinned_ = Turn::nobody;
    }

    ud::Message& pop();
    // A datagram was read from the kernel. True if one here was waiting for it.
    bool kernel_read(const base::Address& source);
    // The kernel's next datagram may be newer than any that is here now.
    void end_kernel_turn() { ahead_of_kernel_.reset(); }

    // Called at intervals. Whether a datagram that was here at the last call still is, while the
    // program has stopped reading, the senders have stopped, or it is far behind the kernel's
    // queue.
    bool has_backlog(base::Time now);
    // The program has been told that it can read, and that stays so until it does, or for long.
    void promise() {
        if (!std::exchange(promised_, true)) promised_at_ = base::never;
    }
    // Whether a recall has come between that and its read, which must then wait for the resend.
    [[nodiscard]] bool owes_resend() const { return promised_ && recalled_; }
    void end_promise() {
        promised_ = false;
        recalled_ = frozen_;
    }
    // The oldest of a lease's datagrams that the program has not peeked at, from `sequence` on.
    std::optional<std::uint32_t> first_unread(std::uint64_t ticket,
                                              std::optional<std::uint32_t> sequence = {});
    // While it is frozen and not empty, it is nobody's turn.
    void freeze(bool frozen) {
        frozen_ = frozen;
        recalled_ = recalled_ || frozen;
    }
    [[nodiscard]] bool frozen() const { return frozen_ && !empty() && pinned_ == Turn::nobody; }
    // Moves to `taken` those of a lease's `count` from `sequence` on that are here. Returns for how
    // many of the kernel's they were waiting.
    int take(std::uint64_t ticket, std::uint32_t sequence, std::uint32_t count,
             ud::Messages& taken);

private:
    // How many datagrams the kernel may give in a row while one here could be read.
    static constexpr unsigned longest_streak = 64;

    [[nodiscard]] bool is_peeked(const ud::Message& message) {
        return pinned_ == Turn::lane && &message == &front();
    }
    void stop_waiting(ud::Message& message);

    ud::Messages messages_;
    std::size_t size_ = 0;
    std::size_t waiting_ = 0;
    std::optional<std::size_t> ahead_of_kernel_;
    unsigned kernel_streak_ = 0;
    unsigned kernel_capacity_ = longest_streak;
    Turn pinned_ = Turn::nobody;
    bool frozen_ = false;
    bool promised_ = false;
    bool recalled_ = false;     // since the last read
    base::Time promised_at_{};  // as first seen by has_backlog()
    // Since has_backlog().
    std::size_t left_over_ = 0;
    bool arrived_ = false;
    bool read_ = false;
};

}  // namespace rs::datagram
