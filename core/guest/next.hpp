// The definitions that follow our hooks. The program's control calls on our sockets go through
// them, so that a preload behind ours, such as a proxy's, still sees them.
#pragma once

#include <sys/socket.h>

#include "core/base/sys.hpp"
#include "core/guest/thread.hpp"

namespace rs::guest {

// Set once, by preload/. Null until then.
struct NextCalls {
    int (*socket)(int, int, int);
    int (*bind)(int, const sockaddr*, socklen_t);
    int (*listen)(int, int);
    int (*connect)(int, const sockaddr*, socklen_t);
    int (*accept)(int, sockaddr*, socklen_t*);
    int (*accept4)(int, sockaddr*, socklen_t*, int);
    int (*getsockname)(int, sockaddr*, socklen_t*);
    int (*getpeername)(int, sockaddr*, socklen_t*);
    int (*getsockopt)(int, int, int, void*, socklen_t*);
    int (*setsockopt)(int, int, int, const void*, socklen_t);
};

inline constinit NextCalls next_calls{};
// Which of the two this thread last called. A seccomp filter may allow only that one.
inline constinit thread_local bool called_accept4 __attribute__((tls_model("initial-exec"))) = true;

// Returns the result or -errno. Under a lock it makes system call `number` itself, because another
// preload may call our hooks.
template <typename Function, typename... Args>
int call_next(Function* next, long number, Args... args) {
    if (BOOST_UNLIKELY(next == nullptr || this_thread.critical_depth != 0))
        return sys::call_int(number, args...);
    const int saved = errno;
    const int result = sys::from_libc(next(args...));
    errno = saved;
    return result;
}

}  // namespace rs::guest
