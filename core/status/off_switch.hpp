// The operator's off switch, which is a guest::Mark. rsocket-stat sets it, and then knocks on the
// door (core/socket/sharing) that every process with a lane has open.
#pragma once

#include "core/guest/marks.hpp"

namespace rs::status {

inline constexpr char door_prefix[] = "rspreload/door/";

constexpr bool says_off(const rlimit& limit) {
    return has_mark(limit, guest::Mark::switched_off);
}

// Asks the kernel.
bool read_off_switch();
// The last answer.
bool was_switched_off();

}  // namespace rs::status
