// What a process's soft RLIMIT_LOCKS says, by how far it is below the hard limit.
//
// Linux ignores that limit, but keeps it for us with no thread, descriptor or file, passes it on
// through fork and exec, and lets only the same user or root change it.
#pragma once

#include <sys/resource.h>

namespace rs::guest {

inline constexpr auto mark_resource = RLIMIT_LOCKS;

enum class Mark : rlim_t {
    none,
    switched_off,  // by the operator
    fatal_filter,  // by the process that installed a seccomp filter which kills for our calls
};

constexpr bool has_mark(const rlimit& limit, Mark mark) {
    return limit.rlim_max - limit.rlim_cur == static_cast<rlim_t>(mark);
}

// False if the hard limit leaves no room.
constexpr bool put_mark(rlimit& limit, Mark mark) {
    if (limit.rlim_max < static_cast<rlim_t>(mark)) return false;
    limit.rlim_cur = limit.rlim_max - static_cast<rlim_t>(mark);
    return true;
}

}  // namespace rs::guest
