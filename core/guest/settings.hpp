// What the process started with. It is read once, when the library is loaded or first called.
#pragma once

#include <sys/stat.h>

#include <array>

#include "config/settings.hpp"

namespace rs::guest {

const config::Settings& settings();
const struct stat& first_stderr();
// As the kernel named it at exec, before any thread was renamed. Empty without RS_STATS.
const std::array<char, 16>& first_name();

}  // namespace rs::guest
