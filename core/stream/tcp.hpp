// What the stream asks of its kernel socket.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <span>

#include "core/base/clock.hpp"
#include "core/socket/cursor.hpp"
#include "core/status/reason.hpp"

namespace rs::stream::tcp {

// The poll bits which say that nothing more can be sent or will arrive, and only the latter.
constexpr std::uint32_t dead = POLLERR | POLLHUP;
constexpr std::uint32_t ended = dead | POLLRDHUP;

// netfilter's option, at both IP levels.
constexpr int original_destination = 80;

// Those bits as the peer has caused them, whatever this end has shut down.
std::uint32_t peers_ending(int fd);
// Whether the connection is up, or has been.
bool has_connected(int fd);
// Why the socket, as it stands, cannot move to a lane, or Reason::none.
status::Reason obstacle(int fd);

// The bytes that have been written to the socket by anyone. Nobody may write meanwhile.
struct Written {
    std::uint64_t total;
    bool open;  // more can be written
};
Written written(int fd, bool is_client);

// The bytes that have arrived. Nobody may read meanwhile.
struct Received {
    std::uint64_t total;
    std::size_t unread;
    bool may_count_fin;  // the connection has ended, and `total` may be one too high
};
Received received(int fd);

// The start of the kernel's tick in which the last byte came. Nothing for a listener.
std::optional<base::Time> last_arrival(int fd);

// For fewer system calls: Received::total, and the part of Written::total that the peer has.
std::uint64_t arrived(int fd);
std::uint64_t acknowledged(int fd, bool is_client);
// Both totals together. What is acknowledged meanwhile counts twice.
std::uint64_t carried(int fd, bool is_client);

std::size_t unread(int fd);
std::size_t unsent(int fd);
// 0 before Linux 5.4.
std::size_t peer_window(int fd);
std::size_t buffer_size(int fd, int name);
// TCP_NOTSENT_LOWAT or the host's default, or 0.
std::size_t unsent_low_water(int fd);
::linger linger_of(int fd);
// The most that SO_SNDBUF can be set to. The first call opens a file.
std::size_t largest_send_buffer();
// Those of the host. Call it early, so that a resend never needs a descriptor to find out.
void read_settings();

// While one exists, the socket takes as much as the kernel allows, whatever the program has set.
class ExtraRoom {
public:
    explicit ExtraRoom(int fd);
    ~ExtraRoom();
    ExtraRoom(const ExtraRoom&) = delete;
    ExtraRoom& operator=(const ExtraRoom&) = delete;

private:
    int fd_;
    std::size_t buffer_;
    int low_water_;
    int locks_ = -1;
};

// Does what autotuning would have, had the lane's traffic come this way. No thread may be receiving
// in the kernel.
void grow_receive_buffer(int fd);
// Has every epoll set, in any process, report what is ready. The kernel knows nothing of a call
// that we refused, so it would give no edge when that can succeed.
void renew_edges(int fd);

// These never wait. They return a count, and advance `data` by it, or -errno.
ssize_t send(int fd, Cursor& data, const msghdr& ancillary, int flags);
ssize_t receive(int fd, Cursor& data, int flags);
// The same as receive() with MSG_PEEK, starting `skip` bytes in.
ssize_t peek(int fd, Cursor& data, int flags, std::size_t skip);
ssize_t send(int fd, std::span<const std::byte> bytes);

// Sends what Nagle's algorithm, a cork or MSG_MORE holds back. Returns whether all is sent.
bool push(int fd);
// Sends the acknowledgement that was waiting for an answer to travel with, if any.
void acknowledge(int fd);
// While set, arriving bytes are dropped unacknowledged. They then cannot make a closed socket reset
// the connection, and discard what it has yet to deliver.
void set_deaf(int fd, bool deaf);
// Resets the connection. Every holder of the socket, and the peer, gets ECONNRESET.
void reset(int fd);

}  // namespace rs::stream::tcp
