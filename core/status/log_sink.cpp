#include "core/status/log_sink.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "core/base/sys.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/settings.hpp"
#include "core/status/error_text.hpp"

namespace rs::status {
namespace {

constinit guest::HereditaryFd held_log;
constinit std::atomic<bool> has_complained{false};

constexpr std::uint64_t bit_of(int signal) {
    return 1ULL << (signal - 1);
}

// Returns 0 or -errno.
long write_quietly(long fd, std::string_view text) {
    pollfd state{static_cast<int>(fd), POLLOUT, 0};
    const timespec at_once{};
    if (sys::call(SYS_ppoll, &state, 1, &at_once, nullptr, 0) == 0) return -EAGAIN;
    // With SIGTTOU blocked, a write from the background does not stop the process.
    std::uint64_t outer = 0;
    std::uint64_t pending = 0;
    guest::change_mask(SIG_BLOCK, bit_of(SIGPIPE) | bit_of(SIGXFSZ) | bit_of(SIGTTOU), &outer);
    if ((outer & (bit_of(SIGPIPE) | bit_of(SIGXFSZ))) != 0)
        sys::call(SYS_rt_sigpending, &pending, sizeof pending);
    const long result = sys::call(SYS_write, fd, text.data(), text.size());
    const std::uint64_t raised = result == -EPIPE   ? bit_of(SIGPIPE)
                                 : result == -EFBIG ? bit_of(SIGXFSZ)
                                                    : 0;
    if ((raised & ~pending) != 0)
        sys::call(SYS_rt_sigtimedwait, &raised, nullptr, &at_once, sizeof raised);
    guest::change_mask(SIG_SETMASK, outer);
    return std::min(result, 0L);
}

void write_to_stderr(std::string_view text) {
    const struct stat& first = guest::first_stderr();
    struct stat current {};
    if (sys::call(SYS_fstat, STDERR_FILENO, &current) < 0 || current.st_dev != first.st_dev ||
        current.st_ino != first.st_ino) {
        return;
    }
    // Under inetd it is the connection itself.
    int domain = AF_UNIX;
    if (S_ISSOCK(current.st_mode)) sys::get_option(STDERR_FILENO, SOL_SOCKET, SO_DOMAIN, domain);
    if (domain == AF_UNIX) write_quietly(STDERR_FILENO, text);
}

long open_log() {
    return sys::call(SYS_openat, AT_FDCWD, guest::settings().log_file.c_str(),
                     O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
}

// It is opened each time, so that the log follows rotation, and as a rule takes no descriptor.
long write_to_file(std::string_view text) {
    const long fd = open_log();
    if (fd < 0) {
        const guest::Lock lock(guest::descriptor_registry_mutex());  // so that it keeps its number
        return held_log ? write_quietly(held_log.get(), text) : fd;
    }
    const long result = write_quietly(fd, text);
    sys::call(SYS_close, fd);
    return result;
}

[[gnu::cold]] BOOST_NOINLINE void complain(long result) {
    if (has_complained.exchange(true)) return;
    try {
        write_to_stderr("rspreload: cannot write to " + guest::settings().log_file + ": " +
                        error_text(static_cast<int>(-result)) + "; the log goes on here\n");
    } catch (const std::bad_alloc&) {
        has_complained = false;
    }
}

}  // namespace

void write_log(const char* text, std::size_t length) {
    const guest::Critical critical;  // a handler must not find the mask changed
    if (!guest::settings().log_file.empty()) {
        const long result = write_to_file({text, length});
        if (result == 0) return;
        complain(result);
    }
    write_to_stderr({text, length});
}

void hold_log_open() {
    if (guest::settings().log_file.empty() || guest::in_vfork_child()) return;
    const guest::DescriptorCreation creation;
    if (held_log) return;
    const long fd = open_log();
    if (fd < 0) return;
    held_log.duplicate(static_cast<int>(fd));
    sys::call(SYS_close, fd);
}

void let_log_go() {
    const guest::DescriptorCreation creation;
    if (!guest::in_vfork_child()) held_log.reset();
}

}  // namespace rs::status
