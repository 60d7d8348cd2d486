// An io_uring that the program makes and enters through syscall(), as libuv does. Each request is
// looked at before the kernel gets it, so a ring costs only the sockets that are named in it.
#pragma once

#include <linux/io_uring.h>

#include "core/socket/socket.hpp"

namespace rs::process {

// After io_uring_setup has returned `fd`.
void ring_created(int fd, const io_uring_params& parameters);

// io_uring_enter. `direct` is the call, and returns its count or -errno.
long enter_ring(int fd, unsigned to_submit, unsigned flags, Attempt direct);

// Before io_uring_register.
void before_ring_registration(unsigned operation);

// For a ring of liburing's, whose requests are seen only in its functions.
// Whether one with these set-up flags has requests that we can read.
bool is_plain_ring(unsigned flags);
void review_library_request(io_uring_sqe& request);
// Every socket goes to the kernel, now and from now on.
void give_up_on_rings();

}  // namespace rs::process
