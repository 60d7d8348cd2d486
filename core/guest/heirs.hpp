// The programs that this one has started, and those that they have: what they still have open.
#pragma once

#include <cstdint>

#include "core/base/clock.hpp"

namespace rs::guest {

// The clock by which /proc tells when a process started. Each `since` below is by this one.
inline base::Time birth_clock() {
    return base::now(CLOCK_BOOTTIME);
}

// Around each call that lets another program inherit descriptors.
void spawn_begins();
void spawn_ends();

// False only if none has this socket, which none could inherit before `since`. It reads /proc,
// which takes milliseconds, so it is for the service thread.
bool heirs_may_hold(std::uint64_t inode, base::Time since);
// The same for the epoll set `fd`, on any thread. Each call reads /proc afresh.
bool heirs_may_hold_set(int fd, base::Time since);
// The same for a socket in forked children, on any thread. One reading serves until the next fork.
bool children_may_hold(std::uint64_t inode, base::Time since);

}  // namespace rs::guest
