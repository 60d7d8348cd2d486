#pragma once

#include <array>

#include "core/socket/lane.hpp"

namespace rs {

// A lane of messages between hosts. A sender knows only an offset that its receiver has passed, so
// a resend says where it starts, in a record, unless both ends are sure to know that already.
class RemoteLane : public Lane {
public:
    // What the sender has said about the resend that ends the current epoch.
    enum class Resend : std::uint8_t {
        unannounced,
        coming,
        from_checkpoint,  // with no record
        from_stop,        // with no record
    };
    // The receiving direction, at one moment.
    struct Incoming {
        std::uint32_t grants = 0;
        std::uint32_t commits = 0;
        std::uint64_t tcp_offset = 0;  // of the last commit
        std::uint64_t consumed = 0;
        // Where a resend with no record starts: the epoch's start, or an offset that was agreed
        // while the lane was idle.
        std::uint64_t checkpoint = 0;
        bool settled = false;  // the sender knows the checkpoint, and nothing later has been read
        std::array<std::byte, 8> sample{};  // the first bytes that were read after the checkpoint
        std::uint8_t sample_size = 0;
        Resend resend = Resend::unannounced;
        bool stop_posted = false;     // until then, no resend starts from it
        bool stop_delivered = false;  // the peer's device has it, whether or not the peer runs
    };
    struct Stopped {
        std::uint64_t from;
        bool needs_record;
    };

    // A random number that only the two ends know.
    [[nodiscard]] virtual std::uint64_t token() const = 0;
    // Whether the device is software, which shares the processors with the programs.
    [[nodiscard]] virtual bool is_soft() const = 0;
    // The TCP socket's buffer sizes, which bound what is pinned.
    virtual void set_buffers(std::size_t send_bytes, std::size_t receive_bytes) = 0;
    virtual void set_no_delay(bool no_delay) = 0;

    [[nodiscard]] virtual Incoming incoming() = 0;
    // Drops what is unread, and what comes before the next commit.
    virtual void end_epoch() = 0;
    // The same for good, and asks for a resend from just where reading stopped. With
    // `reads_on`, somebody needs to know where the resend starts even if the lane fails.
    virtual void stop_receiving(bool reads_on) = 0;

    // Ends the sending direction's epoch.
    virtual Stopped stop_sending() = 0;
    // Written bytes that have not left this host.
    [[nodiscard]] virtual std::size_t unsent() = 0;
};

}  // namespace rs
