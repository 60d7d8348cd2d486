#include "core/os/thread.hpp"

#include <pthread.h>

#include "core/os/fork.hpp"
#include "core/os/sys.hpp"

namespace rs::os {

constinit thread_local ThreadState this_thread __attribute__((tls_model("initial-exec"))){};

Foreign::Foreign() : errno_(errno) {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
    ++this_thread.foreign_depth;
}

Foreign::~Foreign() {
    --this_thread.foreign_depth;
    pthread_setcancelstate(cancel_state_, nullptr);
    errno = errno_;
}

bool in_signal_handler() {
    // A handler that left by a jump never cleared its mark, but its frame is then not above ours.
    constexpr std::uintptr_t deepest_handler = 256 << 10;
    const auto mark = reinterpret_cast<std::uintptr_t>(this_thread.handler_frame);
    return mark - reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) < deepest_handler;
}

[[gnu::hot]] bool in_vfork_child() {
    if (BOOST_LIKELY(!this_thread.may_be_vfork_child)) return false;
    if (sys::call(SYS_getpid) != process_id()) return true;
    this_thread.may_be_vfork_child = false;
    return false;
}

}  // namespace rs::os
