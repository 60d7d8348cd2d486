// What the auto stream needs from a lane, and how it finds one.
//
// A lane is two byte pipes. Each direction goes through grant, commit, data and stop, once, and
// independently of the other. Lane offsets count that direction's lane bytes from 0. The stream
// (core/stream) does everything that touches the TCP socket, EOF included: a lane has no end mark.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>

#include "config/settings.hpp"
#include "core/base/address.hpp"
#include "core/base/ref.hpp"
#include "core/socket/cursor.hpp"
#include "core/status/reason.hpp"

namespace rs {

// The socket above a lane or connection. Call it from any thread, under any lock.
class Listener {
public:
    // An edge: bytes arrived (POLLIN), or there is room again after a short write (POLLOUT).
    virtual void notify(std::uint32_t events) = 0;
    // Something may have changed: waiters look again, and no edge is counted.
    virtual void wake() = 0;
    // PeerState changed. Wakes waiters, and has the service thread look as well.
    virtual void attention() = 0;

protected:
    ~Listener() = default;
};

// What is known of the other end. Flags are only ever set.
struct PeerState {
    bool granted = false;
    bool committed = false;
    bool stopped_receiving = false;  // it wants our direction back on TCP
    bool stopped_sending = false;    // exact lanes only: either end stopped it, at resume_offset
    bool resending = false;          // exact lanes only: it has taken charge of that resend
    bool gone = false;               // lane failed or peer left; bytes that arrived stay readable
    bool corrupt = false;            // it broke the protocol
    std::uint64_t commit_offset = 0;
    std::uint64_t resume_offset = 0;
};

enum class ReadMode : std::uint8_t { consume, peek, discard };

// Called under the socket's lock, from any thread. No method waits for the peer. Destroying a lane
// ends it without waiting, sets `gone` at the peer, and stops calls to the Listener.
class Lane {
public:
    virtual ~Lane() = default;

    // Called once, before anything else.
    virtual void attach(Listener& listener) = 0;
    [[nodiscard]] virtual status::Path path() const = 0;
    // An exact lane stops a direction at an offset that both ends know at once, and its bytes
    // outlive their sender. On any other, the stream puts a resume record in the TCP stream.
    [[nodiscard]] virtual bool exact() const = 0;
    // A random number that both ends know, for the resume record.
    [[nodiscard]] virtual std::uint64_t token() const = 0;

    // Takes in what has arrived, calling notify() for edges. No system call while busy.
    virtual const PeerState& poll() = 0;
    // Asks for a call to the Listener when `events` (POLLIN, POLLOUT) may have become true. The
    // caller polls once more before it sleeps. attention() needs no arming.
    virtual void arm(std::uint32_t events) = 0;
    // Finds out now, by system call if need be, whether the peer is gone.
    virtual void check_peer() {}
    // False if spinning would only keep the peer from running.
    [[nodiscard]] virtual bool worth_spinning() const { return true; }
    // The TCP socket's buffer sizes. A lane should take about as much as TCP would before it
    // refuses a write, or programs that count on that buffering deadlock.
    virtual void set_buffers(std::size_t send_bytes, std::size_t receive_bytes) = 0;

    // Receiving.
    virtual void grant() = 0;
    // Bytes waiting, as of the last poll().
    [[nodiscard]] virtual std::size_t readable() const = 0;
    // Moves up to data.remaining() bytes and advances `data`; a peek starts `skip` bytes in.
    virtual std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) = 0;
    [[nodiscard]] virtual std::uint64_t consumed() const = 0;
    // Ends reading, and sets stopped_receiving at the peer, with our consumed().
    virtual void stop_receiving() = 0;

    // Sending. The peer sees the commit no later than the first byte.
    virtual void commit(std::uint64_t tcp_offset) = 0;
    // When false, and after a short write(), notify(POLLOUT) follows once there is room.
    [[nodiscard]] virtual bool writable() = 0;
    // Takes what fits and advances `data`. Those bytes need no further call to reach the peer.
    virtual std::size_t write(Cursor& data) = 0;
    // A short cut that needs no poll(): takes all of `bytes`, never the first, or declines.
    enum class Shortcut : std::uint8_t { declined, written, written_so_poll };
    virtual Shortcut write_small(std::span<const std::byte> /*bytes*/) {
        return Shortcut::declined;
    }
    [[nodiscard]] virtual std::uint64_t written() const = 0;
    // Written bytes that the peer is not known to have consumed.
    [[nodiscard]] virtual std::size_t backlog() = 0;
    // Written bytes that have not reached the peer, as SIOCOUTQ counts them. What a receive buffer
    // of that size would hold counts as delivered, or a wait for 0 would need the peer to read.
    [[nodiscard]] virtual std::size_t undelivered(std::size_t receive_buffer) {
        const std::size_t unread = backlog();
        return unread - std::min(unread, receive_buffer);
    }
    // Ends writing. Returns an offset that the peer has consumed up to, exactly so on an exact
    // lane.
    virtual std::uint64_t stop_sending() = 0;
    // Contiguous bytes at `offset`, from stop_sending()'s result up to written(). They stay valid
    // until the lane is destroyed, also after it has failed or its device has been removed.
    [[nodiscard]] virtual std::span<const std::byte> retained(std::uint64_t offset) const = 0;
    // Exact lanes only: sets `resending` at the peer.
    virtual void confirm_resend() {}
};

// The TCP connection that a lane is wanted for.
struct Endpoints {
    base::Address local;
    base::Address peer;
    bool is_client = false;  // this end called connect
    config::Policy policy;
};

// One attempt to meet the peer. It starts and ends on the service thread, within a bounded time.
class Search : public base::RefCounted {
public:
    // Gets one call, from a later service callback, with no lock held.
    class Client : public base::RefCounted {
    public:
        virtual void lane_found(std::unique_ptr<Lane> lane) = 0;
        // `tried` is false if the attempt was put off for lack of room, and may be repeated soon.
        virtual void lane_refused(status::Reason reason, bool tried) = 0;
    };

    // Ends it early, on the service thread. The client is released and gets no call.
    virtual void cancel() = 0;
};

}  // namespace rs
