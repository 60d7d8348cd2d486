#include "core/status/log.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "core/base/sys.hpp"
#include "core/guest/settings.hpp"

namespace rs::status {
namespace {

bool stderr_is_usable() {
    const struct stat& first = guest::first_stderr();
    struct stat current {};
    if (sys::call(SYS_fstat, STDERR_FILENO, &current) < 0 || current.st_dev != first.st_dev ||
        current.st_ino != first.st_ino) {
        return false;
    }
    // Under inetd it is the connection itself.
    int domain = AF_UNIX;
    if (S_ISSOCK(current.st_mode)) sys::get_option(STDERR_FILENO, SOL_SOCKET, SO_DOMAIN, domain);
    // A pipe with no reader would raise SIGPIPE.
    pollfd state{STDERR_FILENO, 0, 0};
    const timespec at_once{};
    return domain == AF_UNIX && sys::call(SYS_ppoll, &state, 1, &at_once, nullptr, 0) <= 0;
}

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

void write_log(const char* text, std::size_t length) {
    const std::string& path = guest::settings().log_file;
    if (path.empty()) {
        if (stderr_is_usable()) sys::call(SYS_write, STDERR_FILENO, text, length);
        return;
    }
    // Opened each time, so that logging holds no descriptor and follows rotation.
    const long fd = sys::call(SYS_openat, AT_FDCWD, path.c_str(),
                              O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, 0666);
    if (fd < 0) return;
    sys::call(SYS_write, fd, text, length);
    sys::call(SYS_close, fd);
}

#define RS_LOG_FUNCTION(name, level)                \
    void name(const char* format, ...) {            \
        if (!logs(config::LogLevel::level)) return; \
        va_list arguments;                          \
        va_start(arguments, format);                \
        log_line(format, arguments);                \
        va_end(arguments);                          \
    }
RS_LOG_FUNCTION(log_warning, warning)
RS_LOG_FUNCTION(log_info, info)
RS_LOG_FUNCTION(log_debug, debug)

const char* error_text(int error) {
    const char* text = strerrordesc_np(error);
    return text != nullptr ? text : "Unknown error";
}

}  // namespace rs::status
