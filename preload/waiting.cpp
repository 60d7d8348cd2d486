// poll, select and epoll.
#include "core/process/epoll.hpp"
#include "core/process/poll.hpp"
#include "preload/entry.hpp"
#include "preload/fresh.hpp"
#include "preload/hooks.hpp"
#include "preload/route.hpp"

using namespace rs;
using namespace rs::preload;

namespace {

class Milliseconds {
public:
    explicit Milliseconds(int count)
        : time_{count / 1000, count % 1000 * 1'000'000L}, forever_(count < 0) {}
    [[nodiscard]] const timespec* get() const { return forever_ ? nullptr : &time_; }

private:
    timespec time_;
    bool forever_;
};

template <typename Direct>
int route_poll(pollfd* fds, nfds_t count, process::WaitLimits limits, Direct direct) {
    count = static_cast<unsigned>(count);  // as the kernel takes it
    if (!process::any_is_ours(fds, count)) return direct();
    return restarting([&] {
        return process::poll(fds, count, limits, [&] { return sys::from_libc(direct()); });
    });
}

template <typename Direct>
int route_select(const process::SelectSets& sets, process::WaitLimits limits, timeval* left,
                 Direct direct) {
    if (!process::any_is_ours(sets)) return direct();
    return restarting([&] {
        return process::select(sets, limits, left, [&] { return sys::from_libc(direct()); });
    });
}

template <typename Direct>
int route_epoll_wait(int fd, epoll_event* events, int capacity, process::WaitLimits limits,
                     Direct direct) {
    if (!process::is_ours(fd)) return direct();
    return restarting([&] {
        return process::epoll_wait(fd, events, capacity, limits,
                                   [&] { return sys::from_libc(direct()); });
    });
}

template <typename Real>
int create_epoll(Real& real, int argument) {
    const int fd = with_room([&] { return real(argument); });
    if (fd >= 0 && takes_part()) quietly([fd] { process::epoll_created(fd); });
    return with_way_made(fd);
}

}  // namespace

RS_HOOK(int, poll, (pollfd * fds, nfds_t count, int timeout)) {
    return route_poll(fds, count, {Milliseconds(timeout).get(), nullptr},
                      [=] { return real::poll(fds, count, timeout); });
}

RS_HOOK(int, ppoll, (pollfd * fds, nfds_t count, const timespec* timeout, const sigset_t* mask)) {
    return route_poll(fds, count, {timeout, mask},
                      [=] { return real::ppoll(fds, count, timeout, mask); });
}

RS_HOOK(int, __poll_chk, (pollfd * fds, nfds_t count, int timeout, size_t size)) {
    if (size / sizeof *fds < count) return real::__poll_chk(fds, count, timeout, size);
    return hook_poll(fds, count, timeout);
}

RS_HOOK(int, __ppoll_chk,
        (pollfd * fds, nfds_t count, const timespec* timeout, const sigset_t* mask, size_t size)) {
    if (size / sizeof *fds < count) return real::__ppoll_chk(fds, count, timeout, mask, size);
    return hook_ppoll(fds, count, timeout, mask);
}

RS_HOOK(int, select, (int count, fd_set* read, fd_set* write, fd_set* except, timeval* timeout)) {
    count = process::safe_select_count(count);
    timespec time{};
    if (timeout != nullptr) {
        time = {timeout->tv_sec + timeout->tv_usec / 1'000'000,
                timeout->tv_usec % 1'000'000 * 1000};
    }
    return route_select({count, read, write, except},
                        {timeout != nullptr ? &time : nullptr, nullptr}, timeout,
                        [=] { return real::select(count, read, write, except, timeout); });
}

RS_HOOK(int, pselect,
        (int count, fd_set* read, fd_set* write, fd_set* except, const timespec* timeout,
         const sigset_t* mask)) {
    count = process::safe_select_count(count);
    return route_select({count, read, write, except}, {timeout, mask}, nullptr,
                        [=] { return real::pselect(count, read, write, except, timeout, mask); });
}

RS_HOOK(int, epoll_create, (int size)) {
    return create_epoll(real::epoll_create, size);
}

RS_HOOK(int, epoll_create1, (int flags)) {
    return create_epoll(real::epoll_create1, flags);
}

RS_HOOK(int, epoll_ctl, (int set, int operation, int fd, epoll_event* event)) {
    const auto direct = [=] { return real::epoll_ctl(set, operation, fd, event); };
    if (!process::is_ours(fd)) {
        if (operation == EPOLL_CTL_ADD) process::epoll_gets_stranger(set);
        return direct();
    }
    return to_libc([&] {
        return process::epoll_control(set, operation, fd, event,
                                      [&] { return sys::from_libc(direct()); });
    });
}

RS_HOOK(int, epoll_wait, (int set, epoll_event* events, int capacity, int timeout)) {
    return route_epoll_wait(set, events, capacity, {Milliseconds(timeout).get(), nullptr},
                            [=] { return real::epoll_wait(set, events, capacity, timeout); });
}

RS_HOOK(int, epoll_pwait,
        (int set, epoll_event* events, int capacity, int timeout, const sigset_t* mask)) {
    return route_epoll_wait(set, events, capacity, {Milliseconds(timeout).get(), mask}, [=] {
        return real::epoll_pwait(set, events, capacity, timeout, mask);
    });
}

RS_HOOK(int, epoll_pwait2,
        (int set, epoll_event* events, int capacity, const timespec* timeout,
         const sigset_t* mask)) {
    return route_epoll_wait(set, events, capacity, {timeout, mask}, [=] {
        if (real::epoll_pwait2.exists())
            return real::epoll_pwait2(set, events, capacity, timeout, mask);
        // glibc 2.34 has none, and the program came by syscall().
        return static_cast<int>(to_libc([=] {
            return sys::cancellable(SYS_epoll_pwait2, set, events, capacity, timeout, mask,
                                    sizeof(std::uint64_t));
        }));
    });
}
