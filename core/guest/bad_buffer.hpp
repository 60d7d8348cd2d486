// A bad buffer, which the kernel answers with EFAULT. Checking one first would take a system call,
// so a lane just copies, and the handler of the fault throws out of the copy.
#pragma once

#include <sys/socket.h>

#include <csignal>

#include "core/guest/thread.hpp"

namespace rs::guest {

struct BadBuffer {};

// While one exists, a fault in base::copy on the buffers of `message` throws BadBuffer. For a
// Critical section, once catch_memory_faults() has been called.
class CopyingScope {
public:
    BOOST_FORCEINLINE explicit CopyingScope(const msghdr& message) {
        this_thread.copying = &message;
    }
    BOOST_FORCEINLINE ~CopyingScope() { this_thread.copying = nullptr; }
    CopyingScope(const CopyingScope&) = delete;
    CopyingScope& operator=(const CopyingScope&) = delete;
};

// For the handler of SIGSEGV and SIGBUS. Returns if the fault is not such a one.
void throw_if_bad_buffer(const siginfo_t& info, const ucontext_t& context);

}  // namespace rs::guest
