// Closing, copying and controlling descriptors.
#include "core/process/descriptors.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <climits>
#include <cstdarg>

#include "core/process/table.hpp"
#include "core/stream/custody.hpp"
#include "preload/entry.hpp"
#include "preload/fresh.hpp"
#include "preload/hooks.hpp"

using namespace rs;
using namespace rs::preload;

// Every command takes at most one argument, which fits a pointer.
#define RS_LAST_ARGUMENT(previous)             \
    va_list arguments;                         \
    va_start(arguments, previous);             \
    void* argument = va_arg(arguments, void*); \
    va_end(arguments)

namespace {

// To the program, our descriptors are not open. rdma-core owns some of them.
bool is_hidden(int fd) {
    return BOOST_UNLIKELY(guest::is_internal(fd)) && guest::this_thread.critical_depth == 0;
}

// The next dup2 is called under our locks, and another library's may be made of dup3.
bool follows_copies() {
    return is_participant() && guest::this_thread.critical_depth == 0;
}

template <typename Copy>
int route_copy(int fd, Copy copy) {
    const int result = fresh(with_room(copy));
    if (result < 0 || !process::is_ours(fd)) return result;
    return to_libc([&] { return process::duplicated(fd, result); });
}

using stream::custody::first_lock;

bool is_lock_command(int command) {
    return command == F_GETLK || command == F_SETLK || command == F_SETLKW ||
           command == F_OFD_GETLK || command == F_OFD_SETLK || command == F_OFD_SETLKW;
}

// The program's lock of a whole socket must stop short of ours.
template <typename Real>
int route_lock(Real& real, int fd, int command, struct flock* lock) {
    if (lock == nullptr || lock->l_start != 0 || lock->l_len != 0) return real(fd, command, lock);
    struct flock shorter = *lock;
    shorter.l_len = first_lock;
    const int result = real(fd, command, &shorter);
    if (shorter.l_len == first_lock) shorter.l_len = 0;
    if (result == 0 && (command == F_GETLK || command == F_OFD_GETLK)) *lock = shorter;
    return result;
}

off_t length_to_lock(int fd, off_t length) {
    return length == 0 && process::is_ours(fd) ? first_lock : length;
}

template <typename Real>
int route_fcntl(Real& real, int fd, int command, void* argument) {
    const auto direct = [&] { return real(fd, command, argument); };
    if (is_hidden(fd)) return fail(EBADF);
    if (command == F_DUPFD || command == F_DUPFD_CLOEXEC) {
        // To ask for a high number is no sign that the low ones are taken.
        const auto least = static_cast<int>(reinterpret_cast<std::intptr_t>(argument));
        const int copy = route_copy(fd, direct);
        return guest::has_reached_internal(least) ? copy : with_way_made(copy);
    }
    if (!process::is_ours(fd)) return direct();
    if (is_lock_command(command))
        return route_lock(real, fd, command, static_cast<struct flock*>(argument));
    if (command != F_SETFL) return direct();
    return to_libc([&] {
        const base::Ref<Socket> socket = process::find_socket(fd);
        const auto flags = static_cast<int>(reinterpret_cast<long>(argument));
        // Only the kernel sends SIGIO.
        if (socket && (flags & O_ASYNC) != 0 && !socket->leave(status::Reason::socket_option))
            return -EOPNOTSUPP;
        const int result = sys::from_libc(direct());
        if (socket && result == 0) socket->status_flags_changed(flags);
        return result;
    });
}

}  // namespace

RS_HOOK(int, close, (int fd)) {
    if (process::is_ours(fd)) {
        pthread_testcancel();  // which leaves the descriptor open
        quietly([fd] { process::uninstall(fd); });
    } else if (is_hidden(fd)) {
        return fail(EBADF);
    } else if (BOOST_UNLIKELY(process::abandoned.get(fd) != nullptr)) {
        process::abandoned.slot(fd)->store(nullptr);
    }
    return real::close(fd);
}

RS_HOOK(int, close_range, (unsigned first, unsigned last, int flags)) {
    if (!is_participant()) return real::close_range(first, last, flags);
    return to_libc([&] { return process::close_between(first, last, flags); });
}

RS_HOOK(void, closefrom, (int first)) {
    if (!is_participant()) return real::closefrom(first);
    first = std::max(first, 0);
    if (hook_close_range(first, UINT_MAX, 0) == 0) return;
    // A kernel without close_range. Above the last descriptor that we know of, libc finds them.
    for (; first < process::descriptions.end() || guest::next_internal(first) >= 0; ++first)
        hook_close(first);
    real::closefrom(first);
}

RS_HOOK(int, dup, (int fd)) {
    if (is_hidden(fd)) return fail(EBADF);
    return with_way_made(route_copy(fd, [fd] { return real::dup(fd); }));
}

RS_HOOK(int, dup2, (int fd, int target)) {
    if (fd == target || !follows_copies())
        return is_hidden(fd) ? fail(EBADF) : real::dup2(fd, target);
    return to_libc([&] {
        return process::duplicate_onto(fd, target,
                                       [&] { return sys::from_libc(real::dup2(fd, target)); });
    });
}

RS_HOOK(int, dup3, (int fd, int target, int flags)) {
    if (fd == target || (flags & ~O_CLOEXEC) != 0 || !follows_copies())
        return real::dup3(fd, target, flags);
    return to_libc([&] {
        return process::duplicate_onto(
            fd, target, [&] { return sys::from_libc(real::dup3(fd, target, flags)); });
    });
}

RS_HOOK(int, fcntl, (int fd, int command, ...)) {
    RS_LAST_ARGUMENT(command);
    return route_fcntl(real::fcntl, fd, command, argument);
}

RS_HOOK(int, fcntl64, (int fd, int command, ...)) {
    RS_LAST_ARGUMENT(command);
    return route_fcntl(real::fcntl64, fd, command, argument);
}

RS_HOOK(int, lockf, (int fd, int command, off_t length)) {
    return real::lockf(fd, command, length_to_lock(fd, length));
}

RS_HOOK(int, lockf64, (int fd, int command, off_t length)) {
    return real::lockf64(fd, command, length_to_lock(fd, length));
}

RS_HOOK(int, ioctl, (int fd, unsigned long request, ...)) {
    RS_LAST_ARGUMENT(request);
    // The last two are about the descriptor, and must not count as a forked child's use.
    if (BOOST_LIKELY(!process::is_ours(fd)) || request == FIOCLEX || request == FIONCLEX) {
        return real::ioctl(fd, request, argument);
    }
    return to_libc([&] {
        const base::Ref<Socket> socket = process::find_socket(fd);
        if (!socket) return sys::from_libc(real::ioctl(fd, request, argument));
        if (request == FIOASYNC && argument != nullptr && *static_cast<int*>(argument) != 0 &&
            !socket->leave(status::Reason::socket_option)) {
            return -EOPNOTSUPP;
        }
        return socket->ioctl(fd, request, argument);
    });
}
