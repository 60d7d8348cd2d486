// The epoll calls. `direct` makes the program's own call, and returns its result or -errno.
#pragma once

#include <sys/epoll.h>

#include <span>

#include "core/process/wait.hpp"
#include "core/socket/socket.hpp"

namespace rs::process {

void epoll_created(int fd);
// See EpollSet::lend. False for anything but a set.
bool lend_set(Description& description);

// Before a descriptor that is not ours is added.
void epoll_gets_stranger(int set_fd);
// For an `fd` that is ours.
int epoll_control(int set_fd, int operation, int fd, epoll_event* event, Attempt direct);

// For a `set_fd` that is ours.
int epoll_wait(int set_fd, epoll_event* events, int capacity, const WaitLimits& limits,
               Attempt direct);

// The data of our own entry in a kernel set. It is no pointer, descriptor or small index.
inline constexpr std::uint64_t flag_data = 0xa5f1'7273'7072'656cULL;
// Returns how many events are left.
int drop_flag_event(std::span<epoll_event> events);

}  // namespace rs::process
