// What rsocket-stat can learn about a process that has no status board.
#pragma once

#include <cstdint>

#include "core/status/reason.hpp"

namespace rs::status {

// The library's file holds this, and then its version.
#define RS_VERSION_MARK "@(#)librspreload "

// A process in which the library takes no part maps one more page of that file, with no access, at
// an offset that gives the reason. It needs no descriptor, and forked children have it too.
constexpr std::uint64_t sign_offset(Reason reason) {
    return 1ULL << 40 | std::uint64_t{static_cast<std::uint8_t>(reason)} << 16;
}
void put_up_sign(const char* library, Reason reason);

}  // namespace rs::status
