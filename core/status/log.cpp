#include "core/status/log.hpp"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "core/base/deep_stack.hpp"
#include "core/base/sys.hpp"
#include "core/guest/settings.hpp"
#include "core/guest/thread.hpp"
#include "core/status/log_sink.hpp"

namespace rs::status {
namespace {

[[gnu::format(printf, 1, 0)]] void log_line(const char* format, va_list arguments) {
    const int saved_errno = errno;
    char line[512];
    constexpr int room = sizeof line - 1;
    int length = std::snprintf(line, room, "rspreload[%ld]: ", sys::call(SYS_getpid));
    length += std::max(0, std::vsnprintf(line + length, room - length, format, arguments));
    length = std::min(length, room - 1);
    line[length++] = '\n';
    write_log(line, length);
    errno = saved_errno;
}

}  // namespace

bool logs(config::LogLevel level) {
    return guest::settings().log_level >= level;
}

#define RS_LOG_FUNCTION(name, level)                               \
    void name(const char* format, ...) {                           \
        if (!logs(config::LogLevel::level)) return;                \
        const guest::Critical critical;                            \
        va_list arguments;                                         \
        va_start(arguments, format);                               \
        base::on_deep_stack([&] { log_line(format, arguments); }); \
        va_end(arguments);                                         \
    }
RS_LOG_FUNCTION(log_warning, warning)
RS_LOG_FUNCTION(log_info, info)
RS_LOG_FUNCTION(log_debug, debug)

}  // namespace rs::status
