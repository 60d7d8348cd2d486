// The entry points that other entry points call.
#pragma once

#include <linux/filter.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>

#include <csignal>
#include <cstdint>

#define RS_DECLARE(Result, name, parameters) extern "C" Result hook_##name parameters __asm__(#name)

RS_DECLARE(int, socket, (int, int, int));
RS_DECLARE(int, bind, (int, const sockaddr*, socklen_t));
RS_DECLARE(int, listen, (int, int));
RS_DECLARE(int, connect, (int, const sockaddr*, socklen_t));
RS_DECLARE(int, accept, (int, sockaddr*, socklen_t*));
RS_DECLARE(int, accept4, (int, sockaddr*, socklen_t*, int));
RS_DECLARE(int, shutdown, (int, int));
RS_DECLARE(int, getsockname, (int, sockaddr*, socklen_t*));
RS_DECLARE(int, getpeername, (int, sockaddr*, socklen_t*));
RS_DECLARE(int, getsockopt, (int, int, int, void*, socklen_t*));
RS_DECLARE(int, setsockopt, (int, int, int, const void*, socklen_t));

RS_DECLARE(ssize_t, read, (int, void*, size_t));
RS_DECLARE(ssize_t, readv, (int, const iovec*, int));
RS_DECLARE(ssize_t, preadv2, (int, const iovec*, int, off_t, int));
RS_DECLARE(ssize_t, recv, (int, void*, size_t, int));
RS_DECLARE(ssize_t, recvfrom, (int, void*, size_t, int, sockaddr*, socklen_t*));
RS_DECLARE(ssize_t, recvmsg, (int, msghdr*, int));
RS_DECLARE(int, recvmmsg, (int, mmsghdr*, unsigned, int, timespec*));
RS_DECLARE(ssize_t, write, (int, const void*, size_t));
RS_DECLARE(ssize_t, writev, (int, const iovec*, int));
RS_DECLARE(ssize_t, pwritev2, (int, const iovec*, int, off_t, int));
RS_DECLARE(ssize_t, send, (int, const void*, size_t, int));
RS_DECLARE(ssize_t, sendto, (int, const void*, size_t, int, const sockaddr*, socklen_t));
RS_DECLARE(ssize_t, sendmsg, (int, const msghdr*, int));
RS_DECLARE(int, sendmmsg, (int, mmsghdr*, unsigned, int));
RS_DECLARE(ssize_t, sendfile, (int, int, off_t*, size_t));
RS_DECLARE(ssize_t, splice, (int, loff_t*, int, loff_t*, size_t, unsigned));

RS_DECLARE(int, close, (int));
RS_DECLARE(int, close_range, (unsigned, unsigned, int));
RS_DECLARE(int, dup, (int));
RS_DECLARE(int, dup2, (int, int));
RS_DECLARE(int, dup3, (int, int, int));
RS_DECLARE(int, fcntl, (int, int, ...));
RS_DECLARE(int, ioctl, (int, unsigned long, ...));

RS_DECLARE(int, poll, (pollfd*, nfds_t, int));
RS_DECLARE(int, ppoll, (pollfd*, nfds_t, const timespec*, const sigset_t*));
RS_DECLARE(int, select, (int, fd_set*, fd_set*, fd_set*, timeval*));
RS_DECLARE(int, pselect, (int, fd_set*, fd_set*, fd_set*, const timespec*, const sigset_t*));
RS_DECLARE(int, epoll_create, (int));
RS_DECLARE(int, epoll_create1, (int));
RS_DECLARE(int, epoll_ctl, (int, int, int, epoll_event*));
RS_DECLARE(int, epoll_wait, (int, epoll_event*, int, int));
RS_DECLARE(int, epoll_pwait, (int, epoll_event*, int, int, const sigset_t*));
RS_DECLARE(int, epoll_pwait2, (int, epoll_event*, int, const timespec*, const sigset_t*));

RS_DECLARE(int, mlockall, (int));

namespace rs::preload {

// Fills guest::next_calls.
void publish_next_calls();
// As process::before_filter.
void before_filter(const sock_fprog* filter);
// What a prctl() with these arguments needs first.
void before_prctl(long option, long mode, const sock_fprog* filter);

// Around a clone without CLONE_VM.
void before_clone(std::uint64_t flags);
void after_clone(std::uint64_t flags, bool is_child);

}  // namespace rs::preload
