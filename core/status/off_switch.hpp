// The operator's off switch, which is the process's soft RLIMIT_LOCKS at one below the hard limit.
//
// Linux ignores that limit, but keeps it for us with no thread, descriptor or file, passes it on
// through fork and exec, and lets only the same user or root change it. rsocket-stat sets it, and
// then knocks on the door (core/socket/sharing) that every process with a lane has open.
#pragma once

#include <sys/resource.h>

namespace rs::status {

inline constexpr auto switch_resource = RLIMIT_LOCKS;
inline constexpr char door_prefix[] = "rspreload/door/";

constexpr bool says_off(const rlimit& limit) {
    return limit.rlim_max != 0 && limit.rlim_cur == limit.rlim_max - 1;
}

// Asks the kernel.
bool read_off_switch();
// The last answer.
bool was_switched_off();

}  // namespace rs::status
