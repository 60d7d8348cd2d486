// Messages for the operator. They are safe under any lock, and leave errno alone.
#pragma once

#include "config/settings.hpp"
#include "core/status/error_text.hpp"

namespace rs::status {

[[gnu::format(printf, 1, 2)]] void log_warning(const char* format, ...);  // always shown
[[gnu::format(printf, 1, 2)]] void log_info(const char* format, ...);     // -v: decisions
[[gnu::format(printf, 1, 2)]] void log_debug(const char* format, ...);    // -vv

// Whether a message at this level is shown, for callers whose arguments cost something.
bool logs(config::LogLevel level);

}  // namespace rs::status
