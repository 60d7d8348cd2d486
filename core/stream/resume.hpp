#pragma once

#include <memory>

#include "core/socket/shared_lane.hpp"
#include "core/stream/carrier.hpp"
#include "core/stream/handover.hpp"

namespace rs::stream {

// Where the program's next bytes are.
struct Source {
    enum class Kind : std::uint8_t {
        tcp,
        lane,  // after `tcp_first` bytes of TCP
        none,  // TCP has a record, or bytes that the lane has delivered, in front of them
    };
    Kind kind = Kind::tcp;
    std::uint64_t tcp_first = 0;
    bool more_comes = false;       // bytes that had arrived by the lane are on their way again
    bool is_being_resent = false;  // TCP has nothing but a part of what the lane still has
};

// How a stream moves between TCP and its lane without losing or repeating a byte. There are two
// ways, and a lane's transport decides which. Called under the socket's lock.
class Resume {
public:
    // The times and sizes that depend on the transport.
    struct Traits {
        status::Reason when_gone;
        base::Duration grace;
        bool dies_with_process;  // another holder cannot go on after this process has died
    };

    Resume(Carrier& carrier, ::linger programs) : carrier_(carrier), linger_(programs) {}
    virtual ~Resume() = default;

    virtual Lane& lane() = 0;
    [[nodiscard]] virtual const Traits& traits() const = 0;
    // Sizes the lane by the socket's buffers.
    virtual void fit_buffers() = 0;

    // Sending.
    virtual bool commit(std::uint64_t tcp_offset, bool has_elders) = 0;
    // Ends the epoch, and sends as much of the backlog as TCP will take. Adds that to `count`.
    virtual event::Resent::Outcome resend(bool lane_failed, std::size_t& count) = 0;
    // Whether the last one found another holder in the middle of its own.
    [[nodiscard]] virtual bool is_held_up() const { return false; }
    virtual void end_sending() {}
    // Also before a reset of our own, which the peer must not take for our death.
    virtual void release_linger() { linger_.release(carrier_.fd()); }
    // How long a reader may seem to take nothing before it counts as stalled.
    [[nodiscard]] virtual base::Duration patience(bool full) const = 0;
    // Written bytes that SIOCOUTQ should count.
    [[nodiscard]] virtual std::size_t undelivered() = 0;
    [[nodiscard]] ::linger program_linger() const { return linger_.programs(); }
    virtual void set_program_linger(::linger value) { linger_.set_programs(carrier_.fd(), value); }

    // Receiving. `kernel` is the socket's poll bits, from before `peer`.
    virtual event::Followed follow(std::uint32_t kernel, const PeerState& peer, Source& source) = 0;
    virtual void ask(bool exactly) = 0;
    // The last holder is closing: bytes that may have been read already count as read.
    virtual void expect_no_reader() {}
    // Whether unread bytes have left the lane, and have yet to come again by TCP.
    [[nodiscard]] virtual bool awaits_unread() const { return false; }
    virtual void count_tcp(std::size_t /*bytes*/) {}
    // Whether all that TCP will ever deliver is the program's next bytes, once asked exactly.
    [[nodiscard]] virtual bool tcp_is_clean() const = 0;
    // Whether follow() has to be repeated, though no event will say so.
    [[nodiscard]] virtual bool wants_tick() const { return false; }

    // Those that can see the lane.
    virtual void tell_holders(SharedLane::Deed /*deed*/) {}
    // Both directions are over.
    virtual void retire() {}
    // See SharedLane::inherit. Empty if the child cannot see the lane.
    virtual std::unique_ptr<Resume> inherit(Carrier& /*carrier*/, bool /*wanted*/) { return {}; }
    virtual void fold() {}

protected:
    // Sends the lane's bytes from `offset` on, and returns how far TCP took them.
    std::uint64_t send_backlog(std::uint64_t offset, const msghdr& ancillary = {});

    Carrier& carrier_;
    ZeroLinger linger_;
};

// Each takes a lane of its own kind, and is empty if memory is short.
std::unique_ptr<Resume> resume_exactly(std::unique_ptr<Lane> shared, Carrier& carrier);
std::unique_ptr<Resume> resume_by_record(std::unique_ptr<Lane> remote, Carrier& carrier);

}  // namespace rs::stream
