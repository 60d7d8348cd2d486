// Copying and closing descriptors.
#pragma once

#include "core/socket/socket.hpp"

namespace rs::process {

// `copy` has just been made from `fd`. Returns `copy`, or closes it and returns -errno.
int duplicated(int fd, int copy);

// For a new descriptor that has reached ours, which are given up. Servers size their tables for
// the numbers that the kernel would give, and so may never meet EMFILE.
void make_way_for(int fd);
// The same, and returns the number that it would have had without ours. Not for a file, since
// closing one drops the program's locks.
int make_way_for_socket(int fd);

// dup2() or dup3(), for two different numbers. `direct` is the call. Returns `target` or -errno.
int duplicate_onto(int fd, int target, Attempt direct);

// close_range(), which skips the library's own descriptors. Returns 0 or -errno.
int close_between(unsigned first, unsigned last, int flags);

}  // namespace rs::process
