// splice between one of our sockets and a pipe.
#pragma once

#include <sys/types.h>

#include "core/socket/socket.hpp"

namespace rs::process {

struct Splice {
    int from;
    int to;
    std::size_t length;
    unsigned flags;
    bool has_offset;
};

// Returns a count or -errno, as `direct` does, which makes the program's own call. A lane serves
// the calls that cannot block, and any other returns the socket to the kernel.
ssize_t splice(const Splice& call, Attempt direct);

}  // namespace rs::process
