#pragma once

#include <sys/eventfd.h>

#include "core/base/list.hpp"
#include "core/base/sys.hpp"
#include "core/guest/fd.hpp"

namespace rs::reactor {

// An eventfd that wakes a thread out of ppoll or epoll_wait.
struct Waker : base::ListNode<> {
    guest::Fd fd;

    int open() {
        return fd.open([] { return sys::call(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK); });
    }
    void ring() const {
        const std::uint64_t one = 1;
        sys::call(SYS_write, fd.get(), &one, sizeof one);
    }
    void drain() const {
        std::uint64_t count = 0;
        sys::call(SYS_read, fd.get(), &count, sizeof count);
    }
};

}  // namespace rs::reactor
