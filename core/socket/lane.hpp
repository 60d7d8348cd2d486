// What the auto stream needs from a lane, and how it finds one.
//
// A lane is two independent byte pipes. Each lives in epochs: the receiver grants, the sender
// commits at a TCP offset, bytes flow, and the sender resends over TCP those that are still unread.
// The stream (core/stream) does everything that touches the TCP socket: a lane has no end mark.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "config/settings.hpp"
#include "core/base/address.hpp"
#include "core/base/marking.hpp"
#include "core/base/ref.hpp"
#include "core/reactor/bell_set.hpp"
#include "core/reactor/sleeper.hpp"
#include "core/reactor/spinner.hpp"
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

// What is known of the other end.
struct PeerState {
    // A grant carries this much of the number of bytes that its TCP socket has received.
    static constexpr std::uint32_t offset_mask = (1U << 24) - 1;

    std::uint32_t changes = 0;  // grows with every piece of news but bytes and room
    std::uint32_t grants = 0;   // each allows one commit
    std::uint32_t granted_at = 0;
    bool wants_return = false;  // our sending direction must go back to TCP, for good
    bool gone = false;          // lane failed or peer left; bytes that arrived stay readable
    bool corrupt = false;       // it broke the protocol
    status::Reason shortage{};  // this end lacks memory, and wants both directions back
};

struct FileRange {
    int file;
    off_t position;
    std::size_t length;
    std::span<std::byte> scratch;  // for a lane that will not have the file read straight into it
};

enum class ReadMode : std::uint8_t { consume, peek, discard };

// The data path. SharedLane and RemoteLane add the two ways in which an epoch ends.
//
// Called under the socket's lock, from any thread. No method waits for the peer. Destroying a lane
// ends it without waiting, sets `gone` at the peer, and stops calls to the Listener.
class Lane {
public:
    virtual ~Lane() = default;

    // Called once, before anything else.
    virtual void attach(Listener& listener) = 0;
    // Gives up all that needs a descriptor or the service thread. What has arrived stays readable.
    virtual void disconnect() = 0;
    [[nodiscard]] virtual status::Path path() const = 0;

    // Takes in what has arrived, calling notify() for edges. No system call while busy.
    virtual const PeerState& poll() = 0;
    // Asks for a call to the Listener when `events` (POLLIN, POLLOUT) may have become true. The
    // caller polls once more before it sleeps. attention() needs no arming.
    virtual void arm(std::uint32_t events) = 0;
    // The same, with the peer waking the very thread that waits, if the lane has a way. The first
    // says whether it has, and the second is otherwise empty.
    virtual bool arm_bell(std::uint32_t events, reactor::BellSet& /*bells*/) {
        arm(events);
        return false;
    }
    virtual reactor::SharedFutex arm_futex(std::uint32_t events) {
        arm(events);
        return {};
    }
    // Where the peer last ran, which decides whether a spin can be answered.
    [[nodiscard]] virtual reactor::Prospect prospect() const {
        return reactor::Prospect::other_cpu;
    }

    // Receiving. `received` is the TCP socket's count, for the sender to check against its own.
    virtual void grant(std::uint64_t received) = 0;
    // TCP's bytes have all been read. A sender that waits for its queue to drain hears nothing of
    // that from the kernel.
    virtual void tcp_drained() {}
    // Bytes waiting, as of the last poll().
    [[nodiscard]] virtual std::size_t readable() const = 0;
    // When the first of them was written, if that is known. It is only for later writes, once this
    // has been asked. `time` is about now.
    virtual std::optional<base::Time> arrival(base::Time /*time*/) { return {}; }
    // The same for the first byte of the last resend.
    virtual std::optional<base::Time> arrival_of_resent(base::Time /*time*/) { return {}; }
    // Where poll() misses the cache once the peer has written. It is only fit to be prefetched.
    [[nodiscard]] virtual const void* polled_line() const { return nullptr; }
    // Moves up to data.remaining() bytes and advances `data`; a peek starts `skip` bytes in. It
    // falls short of readable() only if the next poll() has news.
    virtual std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) = 0;
    // Sets `wants_return` at the peer. Reading goes on until the resend.
    virtual void ask_return() = 0;

    // Sending. The peer sees the commit no later than the first byte.
    virtual void commit(std::uint64_t tcp_offset) = 0;
    // The most that backlog() may be.
    virtual void set_limit(std::size_t bytes) = 0;
    // When false, and after a short write(), notify(POLLOUT) follows once there is room.
    [[nodiscard]] virtual bool writable() = 0;
    // How many of `wanted` bytes the next write() will take, unless the epoch ends. After 0,
    // notify(POLLOUT) follows too.
    [[nodiscard]] virtual std::size_t make_room(std::size_t wanted) = 0;
    // Takes what fits and advances `data`. Those bytes need no further call to reach the peer.
    virtual std::size_t write(Cursor& data) = 0;
    // A short cut that needs no poll(): takes all of `bytes`, or none.
    virtual bool write_small(std::span<const std::byte> /*bytes*/) { return false; }
    // The same as write(), straight from a file's cached pages. 0 if the lane has no way.
    virtual std::size_t write_file(const FileRange& /*range*/) { return 0; }
    // Lane offsets count a direction's lane bytes from 0, through every epoch.
    [[nodiscard]] virtual std::uint64_t written() const = 0;
    // Written bytes that the peer is not known to have consumed.
    [[nodiscard]] virtual std::size_t backlog() = 0;
    // How much of its memory both directions have needed, if that comes a page at a time.
    [[nodiscard]] virtual std::size_t footprint() const { return 0; }
    // Contiguous bytes of the backlog, at `offset`. Once the epoch has been stopped they stay
    // valid until the next commit, also after the lane has failed or its device has been removed.
    [[nodiscard]] virtual std::span<const std::byte> retained(std::uint64_t offset) const = 0;
    // Frees memory that it has not needed since the last call. Returns whether a later call may.
    virtual bool trim() { return false; }
    // Since when the peer's process has left some request unanswered, if that is known.
    [[nodiscard]] virtual base::Time silent_since() const { return base::never; }
};

// The TCP timestamp of a connection's SYN, which NAT leaves alone. A server has seen it, and a
// client knows it to within a few milliseconds.
struct SynStamp {
    static constexpr std::uint32_t unknown = ~0U;
    std::uint32_t first = 0;
    std::uint32_t span = unknown;

    [[nodiscard]] bool known() const { return span != unknown; }
    [[nodiscard]] bool may_be(SynStamp other) const {
        return first - other.first <= other.span || other.first - first <= span;
    }
};

// The TCP connection that a lane is wanted for.
struct Endpoints {
    base::Address local;
    base::Address peer;
    bool is_client = false;  // this end called connect
    config::Policy policy;
    std::uint64_t inode = 0;  // of our socket
    base::Marking marking{};
    int fd = -1;  // off the socket's lock, it may no longer be ours
    // Where the client connected to, before any NAT in this network namespace.
    base::Address dialled{};
    SynStamp syn{};

    [[nodiscard]] const base::Address& client() const { return is_client ? local : peer; }
    // Our address, as the peer's socket has it.
    [[nodiscard]] const base::Address& apparent() const { return is_client ? local : dialled; }
};

// One attempt to meet the peer. It starts and ends on the service thread, within a bounded time.
class Search : public base::RefCounted {
public:
    // Gets one call, from a later service callback, with no lock held.
    class Client : public base::RefCounted {
    public:
        // It is a SharedLane or a RemoteLane, according to who started the search.
        virtual void lane_found(std::unique_ptr<Lane> lane) = 0;
        // `tried` is false if the attempt was put off for lack of room, and may be repeated soon.
        virtual void lane_refused(status::Reason reason, bool tried) = 0;
    };

    // On the service thread: whether a sender loses nothing by waiting for it, because the peer has
    // answered, or has yet to read what TCP has brought it.
    [[nodiscard]] virtual bool is_worth_a_wait() const { return false; }
    // Ends it early, on the service thread. The client is released and gets no call.
    virtual void cancel() = 0;
};

}  // namespace rs
