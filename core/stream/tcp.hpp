// What the stream asks of its kernel socket.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <span>

#include "core/socket/cursor.hpp"
#include "core/status/reason.hpp"

namespace rs::stream::tcp {

// The poll bits which say that nothing more can be sent or will arrive, and only the latter.
constexpr std::uint32_t dead = POLLERR | POLLHUP;
constexpr std::uint32_t ended = dead | POLLRDHUP;

// Whether the connection is up, or has been.
bool has_connected(int fd);
// Why the socket, as it stands, cannot move to a lane, or Reason::none.
status::Reason obstacle(int fd);
// Whether setting this option asks for something that a lane does not do.
bool needs_kernel(int level, int name, const void* value, socklen_t length);

// How many bytes have been written to the socket, and read from it, by anyone. Empty unless the
// connection is established. Nobody may write, or read, meanwhile.
std::optional<std::uint64_t> written_offset(int fd);
std::optional<std::uint64_t> read_offset(int fd);

std::size_t unread(int fd);
// About how many more bytes a write would take without waiting.
std::size_t room(int fd);
std::size_t buffer_size(int fd, int name);
// Does what autotuning would have, had the lane's traffic come this way. No thread may be receiving
// in the kernel.
void grow_receive_buffer(int fd);

// These never wait. They return a count, and advance `data` by it, or -errno.
ssize_t send(int fd, Cursor& data, int flags);
ssize_t receive(int fd, Cursor& data, int flags);
// The same as receive() with MSG_PEEK, starting `skip` bytes in.
ssize_t peek(int fd, Cursor& data, int flags, std::size_t skip);
ssize_t send(int fd, std::span<const std::byte> bytes);

// Sends what Nagle's algorithm, a cork or MSG_MORE holds back.
void push(int fd);
// Resets the connection. Every holder of the socket, and the peer, gets ECONNRESET.
void reset(int fd);

}  // namespace rs::stream::tcp
