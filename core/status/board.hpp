// The writer's side of the status board. Each function may be called under any socket's lock.
#pragma once

#include "core/status/board_layout.hpp"

namespace rs::status {

// A fresh record, whose address stays valid until it is released. Null if there is no room.
BoardRecord* take_record();
void release_record(BoardRecord* record);
// From now on release_record() makes no system call, which a seccomp filter could punish.
void keep_board_mapped();

// Changes whenever the board's descriptor is given up. Records taken before that still work, but
// rsocket-stat no longer sees them.
std::uint32_t board_generation();

}  // namespace rs::status
