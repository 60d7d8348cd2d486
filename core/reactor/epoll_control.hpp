#pragma once

#include <sys/epoll.h>

#include "core/base/sys.hpp"
#include "core/guest/fd.hpp"

namespace rs::reactor {

// For an epoll set of our own. Returns 0 or -errno.
inline int epoll_control(const guest::Fd& epoll, int operation, int fd, std::uint32_t events,
                         std::uint64_t key) {
    epoll_event event{events, {.u64 = key}};
    return sys::call_int(SYS_epoll_ctl, epoll.get(), operation, fd, &event);
}

}  // namespace rs::reactor
