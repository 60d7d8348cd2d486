#pragma once

#include "core/guest/fd.hpp"
#include "core/socket/lane.hpp"

namespace rs::stream {

// Makes a loopback TCP connection whose peer has closed, and which reads as the rest of a stream:
// what `fd` has unread, then what `lane` has. Takes nothing from either. Returns 0 or -errno.
int fill_stand_in(guest::Fd& stand_in, int fd, Lane& lane);

}  // namespace rs::stream
