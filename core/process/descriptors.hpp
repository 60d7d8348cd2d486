// Copying and closing descriptors.
#pragma once

#include "core/socket/socket.hpp"

namespace rs::process {

// `copy` has just been made from `fd`. Returns `copy`, or closes it and returns -errno.
int duplicated(int fd, int copy);

// Gives up our descriptors, and moves a new socket to the number that it would have had without
// them. Returns its number.
int renumber(int fd);

// dup2() or dup3(), for two different numbers. `direct` is the call. Returns `target` or -errno.
int duplicate_onto(int fd, int target, Attempt direct);

// close_range(), which skips the library's own descriptors. Returns 0 or -errno.
int close_between(unsigned first, unsigned last, int flags);

}  // namespace rs::process
