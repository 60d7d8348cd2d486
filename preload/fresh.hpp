// A number that the kernel has just handed out is none of our sockets, whatever the table says: an
// inline system call may have closed one. The new file's bytes must not go to that socket's peer.
#pragma once

#include <cstdio>

#include "core/process/descriptors.hpp"
#include "core/process/stdio_numbers.hpp"
#include "core/process/table.hpp"
#include "preload/entry.hpp"

namespace rs::preload {

// Returns `fd`, which may be -1.
inline int fresh(int fd) {
    if (BOOST_UNLIKELY(process::is_ours(fd))) quietly([fd] { process::forget_closed(fd); });
    return fd;
}

// Returns `fd`, which the table must already describe rightly.
inline int with_way_made(int fd) {
    if (BOOST_UNLIKELY(guest::has_reached_internal(fd)))
        quietly([fd] { process::make_way_for(fd); });
    return fd;
}

inline int new_file(int fd) {
    return with_way_made(fresh(fd));
}

// Returns `stream`, which may be null.
inline FILE* opened(FILE* stream) {
    if (stream != nullptr) process::stdio_numbers.add(fileno_unlocked(stream));
    return stream;
}

}  // namespace rs::preload
