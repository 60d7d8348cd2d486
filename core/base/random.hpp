#pragma once

#include <sys/random.h>

#include <cstdint>

#include "core/base/clock.hpp"
#include "core/base/sys.hpp"

namespace rs::base {

// For names and tokens that must differ. Nothing relies on their being secret.
inline std::uint64_t random_number() {
    std::uint64_t number = 0;
    if (sys::call(SYS_getrandom, &number, sizeof number, GRND_NONBLOCK) < 0) {
        number =
            static_cast<std::uint64_t>(now().time_since_epoch().count()) * 0x9e3779b97f4a7c15ULL;
    }
    return number;
}

}  // namespace rs::base
