// What the process started with. It is read once, when the library is loaded or first called.
#pragma once

#include <sys/stat.h>

#include "config/settings.hpp"

namespace rs::guest {

const config::Settings& settings();
const struct stat& first_stderr();

}  // namespace rs::guest
