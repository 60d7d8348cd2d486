// Whether the structures that a call points to can be read. If not, the call is left to the kernel,
// which fails it before it touches the socket. They cost no system call, but for a process's first.
#pragma once

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cstddef>

#include "core/socket/socket.hpp"

namespace rs::process {

// Also true for a count that the kernel refuses, since nothing is then read.
bool is_readable(const iovec* vectors, std::size_t count);
// With its iovecs, and for a send its address and ancillary data.
bool is_readable(const msghdr* message, Direction direction);
// How many of the messages are, before the first that is not.
unsigned count_readable(const mmsghdr* messages, unsigned count, Direction direction);
bool is_writable(epoll_event* event);

}  // namespace rs::process
