#pragma once

#include <sys/socket.h>

#include <optional>

#include "core/socket/lane.hpp"

namespace rs {

// A lane in memory that both ends see, and their forked children too. Every byte is taken exactly
// once, by compare-and-swap: by a reader, or by the one holder that has claimed the resend.
class SharedLane : public Lane {
public:
    // What one holder of this end has done to the socket, and the kernel does not tell the others.
    enum Deed : std::uint32_t { shut_read = 1, sent_fin = 2, took_unread = 4, took_error = 8 };
    // The receiving direction, at one moment.
    struct Incoming {
        std::uint64_t tcp_offset = 0;  // where in the TCP stream the unread bytes belong
        bool committed = false;        // TCP has nothing past that offset
        bool resending = false;        // a resend has the unread bytes
        bool closed = false;           // nothing will be written again
        bool guarded = false;          // the sender's zero linger is not its program's
        bool awaits_grant = false;
        bool has_elders = false;
    };
    // A resend. Lane byte `n` belongs at TCP offset `n + skew`.
    struct Claim {
        std::uint64_t from;
        std::uint64_t skew;
        bool interrupted;  // its last claimant died or stopped, having sent any number of bytes
        unsigned turn;
    };
    // A control message that TCP ignores, whatever else the peer writes here: see stream::Turn.
    struct Turns {
        static constexpr std::size_t first = sizeof(cmsghdr);
        // The kernel needs no memory for a message of up to this length.
        static constexpr std::size_t last = first + 20;
        std::atomic<std::size_t> current;
        std::byte rest[last - sizeof current];
    };

    // Looks afresh, also at readable().
    virtual Incoming incoming() = 0;
    // The sender has died, and TCP delivered `received` bytes in all. Makes the rest of its resend
    // readable again. False if bytes are missing that the lane never held.
    virtual bool recover(std::uint64_t received) = 0;
    // How far this end's holders have read the TCP stream, and the other end's.
    virtual std::atomic<std::uint64_t>& tcp_read() = 0;
    [[nodiscard]] virtual std::uint64_t peer_tcp_read() const = 0;
    // Finds out now whether the peer's process is gone. Empty if there is no link to tell.
    virtual std::optional<bool> check_gone() = 0;
    // How many this process has to the one at the other end, roughly.
    [[nodiscard]] virtual std::size_t lanes_to_peer() const = 0;

    virtual Turns& turns() = 0;
    // Takes the backlog from the reader, or from a claim of no later turn, whose resent() then does
    // nothing. A resend up to written() ends the epoch.
    virtual Claim claim(unsigned turn) = 0;
    virtual void resent(const Claim& claim, std::uint64_t up_to) = 0;
    // After the last resend. From now on no holder can write, or set the guard.
    virtual void close_sending() = 0;
    // If nothing is left to read or resend.
    virtual void free_pages() = 0;
    // Tells the peer that a holder which cannot see the lane may write to TCP behind an empty one.
    virtual void expect_elders() = 0;
    virtual void set_guarded(bool guarded) = 0;
    [[nodiscard]] virtual bool guarded() const = 0;

    // `took_unread` also empties the receiving direction.
    virtual void tell_holders(Deed deed) = 0;
    [[nodiscard]] virtual bool was_told(Deed deed) const = 0;
    // Tells forked children that nothing here concerns them any more.
    virtual void retire() = 0;
    // In a forked child, on the parent's object, which another thread may have been changing. The
    // mapping passes to a lane that can read and resend but never write, or is unmapped if the lane
    // has been retired or is not `wanted`.
    virtual std::unique_ptr<SharedLane> inherit(bool wanted) = 0;
    // The same child gives up most of the mapping until then.
    virtual void fold() = 0;
};

}  // namespace rs
