#include "core/process/descriptors.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "core/process/lifecycle.hpp"
#include "core/process/sockets.hpp"
#include "core/process/stdio_numbers.hpp"
#include "core/process/table.hpp"

namespace rs::process {
namespace {

// A vfork child's copies are not in the table at all.
bool keeps_working(int fd, int copy) {
    if (guest::in_vfork_child()) return let_go(fd, status::Reason::exec);
    return !stdio_numbers.contains(copy) || let_go(fd, status::Reason::stdio);
}

int record(int fd, int copy) {
    if (guest::in_vfork_child()) return copy;
    const base::Ref<Description> description = peek(fd);
    if (!description || install(copy, description) || let_go(fd, status::Reason::no_memory))
        return copy;
    sys::call(SYS_close, copy);
    return -ENOMEM;
}

int replace(int target, Attempt direct) {
    if (guest::in_vfork_child()) return static_cast<int>(direct());
    for (bool has_made_room = false;;) {
        if (guest::is_internal(target) && guest::move_internal(target) < 0) {
            if (std::exchange(has_made_room, true) || !make_room()) return -EBUSY;
            continue;
        }
        const guest::DescriptorCreation creation;
        const guest::Lock placement(guest::descriptor_registry_mutex());
        if (!guest::is_internal(target)) return static_cast<int>(direct());
    }
}

}  // namespace

int duplicated(int fd, int copy) {
    // First, so that a stand-in takes the copy's place too.
    const int result = record(fd, copy);
    if (result < 0 || keeps_working(fd, copy)) return result;
    uninstall(copy);
    sys::call(SYS_close, copy);
    return -EOPNOTSUPP;
}

void make_way_for(int fd) {
    // Not make_room(): after a chroot, the log and /proc could not be opened again.
    if (!is_filtered()) vacate(status::Reason::no_descriptors);
    guest::keep_internal_above(fd);
}

int make_way_for_socket(int fd) {
    const bool was_displaced = !is_filtered() && guest::next_internal(0) < fd;
    make_way_for(fd);
    if (!was_displaced) return fd;
    const bool closes_on_exec = sys::call(SYS_fcntl, fd, F_GETFD) == FD_CLOEXEC;
    const int copy = sys::call_int(SYS_fcntl, fd, closes_on_exec ? F_DUPFD_CLOEXEC : F_DUPFD, 0);
    if (copy < 0 || duplicated(fd, copy) < 0) return fd;
    uninstall(std::max(fd, copy));
    sys::call(SYS_close, std::max(fd, copy));
    return std::min(fd, copy);
}

int duplicate_onto(int fd, int target, Attempt direct) {
    if (guest::is_internal(fd)) return -EBADF;
    // A call that fails must leave the target open.
    if (is_ours(target) && sys::call(SYS_fcntl, fd, F_GETFD) < 0) return -EBADF;
    if (target >= 0 && !keeps_working(fd, target)) return -EOPNOTSUPP;
    uninstall(target);

    const int result = replace(target, direct);
    return result < 0 ? result : record(fd, target);
}

int close_between(unsigned first, unsigned last, int flags) {
    if (first > last || first > INT_MAX || (flags & ~CLOSE_RANGE_UNSHARE) != 0) {
        return sys::call_int(SYS_close_range, first, last, flags);
    }
    // An old kernel, or a filter, refuses the call, and the descriptors must then stay ours.
    if (const int result = sys::call_int(SYS_close_range, ~0U, ~0U, 0); result < 0) return result;
    if (flags != 0) vacate(status::Reason::single_thread);

    const auto in_range = [last](int fd) { return fd >= 0 && static_cast<unsigned>(fd) <= last; };
    for (int fd = descriptions.next(static_cast<int>(first)); in_range(fd);
         fd = descriptions.next(fd + 1)) {
        uninstall(fd);
    }
    const guest::DescriptorCreation creation;
    const guest::Lock placement(guest::descriptor_registry_mutex());
    for (int fd = guest::next_internal(static_cast<int>(first)); in_range(fd);
         fd = guest::next_internal(fd + 1)) {
        if (static_cast<unsigned>(fd) > first) sys::call(SYS_close_range, first, fd - 1, flags);
        first = fd + 1;
    }
    return first > last ? 0 : sys::call_int(SYS_close_range, first, last, flags);
}

}  // namespace rs::process
