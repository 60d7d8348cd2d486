// An established rsocket stream on an RC queue pair. Get one from dial.hpp or acceptor.hpp.
#pragma once

#include <infiniband/sa.h>
#include <sys/socket.h>
#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "core/base/clock.hpp"
#include "core/base/marking.hpp"
#include "core/socket/cursor.hpp"
#include "core/socket/lane.hpp"
#include "core/status/reason.hpp"

namespace rs::rc {

// The options that are fixed at set-up. A buffer size that is set is the most that it grows to.
struct Sizes {
    std::uint32_t send_queue = 384;
    std::uint32_t receive_queue = 384;
    std::uint32_t inline_bytes = 64;
    std::uint32_t iomap_entries = 0;
    std::optional<std::uint32_t> send_bytes;
    std::optional<std::uint32_t> receive_bytes;
    base::Marking marking{};
};

// What the tunable files and variables ask for.
Sizes default_sizes();

// Flags are only ever set. Bytes that arrived before any of them stay readable.
struct Ending {
    bool peer_shut_down = false;     // SHUTDOWN or DISCONNECT came: EOF follows the last byte
    bool peer_disconnected = false;  // DISCONNECT came, or SHUTDOWNs crossed: it reads no more
    // The connection broke without those: a dead peer, path or device, or a protocol violation.
    // Unless peer_shut_down is set, the stream may be short.
    bool reset = false;
};

struct Counters {
    std::uint64_t work_requests = 0;  // on the send queue
    std::uint64_t doorbells = 0;      // ibv_post_send calls
    std::uint64_t signalled = 0;      // send completions
    std::uint64_t receive_posts = 0;  // ibv_post_recv calls
    std::uint64_t writes = 0;         // write() and iowrite() calls that took bytes
    std::size_t largest_window = 0;
};

// Call under the socket's lock, from any thread. No method waits for the peer.
//
// Destroying it is close(): calls to the Listener stop, and what has been written is delivered in
// the background, then DISCONNECT. At exit the process waits for that while the peer makes
// progress. A forked child must abandon it (unique_ptr::release).
class Connection {
public:
    virtual ~Connection() = default;

    // Until this is called, what arrives is kept and nobody is told. A change of Ending comes as
    // notify(POLLIN | POLLOUT), with no arming.
    virtual void attach(Listener& listener) = 0;
    // As in Lane: takes in what has arrived, with notify() for edges; asks for a wake-up.
    virtual Ending poll() = 0;
    virtual void arm(std::uint32_t events) = 0;

    // As in Lane. A short write() or a false writable() is followed by notify(POLLOUT).
    [[nodiscard]] virtual std::size_t readable() const = 0;
    // Whether no more can come until some are read.
    [[nodiscard]] virtual bool is_full() const = 0;
    virtual std::size_t read(Cursor& data, ReadMode mode, std::size_t skip) = 0;
    [[nodiscard]] virtual bool writable() = 0;
    virtual std::size_t write(Cursor& data) = 0;
    // The same after a poll(), for less. The first polls only if too little is readable. The second
    // takes nothing if the peer reads no more.
    virtual std::size_t poll_and_read(Cursor& data, ReadMode mode, std::size_t skip,
                                      Ending& ending) = 0;
    virtual std::size_t poll_and_write(Cursor& data) = 0;
    // Written bytes that are not known to have reached the peer's memory.
    [[nodiscard]] virtual std::size_t backlog() = 0;

    // Each follows the bytes already written, and ends writing. Repeats are harmless.
    virtual void shut_down() = 0;   // SHUTDOWN
    virtual void disconnect() = 0;  // DISCONNECT
    // Drops unsent bytes and breaks the connection, so that the peer sees a reset.
    virtual void abort() = 0;
    // Probes an idle peer this often. Zero stops it.
    virtual void set_keepalive(base::Duration interval) = 0;

    virtual void set_no_delay(bool no_delay) = 0;
    // Around an exec, which closes the connection without a DISCONNECT, unless it fails. Set it
    // once backlog() is 0, and the peer will take that for the stream's end.
    virtual void set_parting(bool parting) = 0;
    [[nodiscard]] virtual bool parting_unheard() = 0;

    // riomap: the offset (-1 selects the buffer's address), or -errno. Only a `writable` buffer is
    // shown to the peer; either kind is a source that iowrite need not copy.
    virtual off_t iomap(void* buffer, std::size_t length, bool writable, off_t offset) = 0;
    // 0 or -EINVAL.
    virtual int iounmap(void* buffer, std::size_t length) = 0;
    // Takes what fits, within one of the peer's mappings, and advances `data`. Returns the count,
    // -EAGAIN (then notify(POLLOUT) follows), -ENXIO if `offset` is unmapped, or -EPIPE.
    virtual ssize_t iowrite(Cursor& data, std::uint64_t offset) = 0;
    // True while the device still reads a mapped source: riowrite must wait before it returns,
    // whatever its flags. That needs no call by the peer. notify(POLLOUT) follows.
    [[nodiscard]] virtual bool source_in_use() = 0;

    [[nodiscard]] virtual status::Path path() const = 0;
    // As granted. The buffer sizes are the limits of growth.
    [[nodiscard]] virtual Sizes sizes() const = 0;
    [[nodiscard]] virtual Counters counters() const = 0;
    // AF_INET, AF_INET6 or AF_IB, as the CM reports them.
    [[nodiscard]] virtual const sockaddr_storage& local_address() const = 0;
    [[nodiscard]] virtual const sockaddr_storage& peer_address() const = 0;
    // The resolved path; null on iWARP.
    [[nodiscard]] virtual const ibv_sa_path_rec* route() const = 0;
};

}  // namespace rs::rc
