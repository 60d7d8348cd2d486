#include "core/guest/thread.hpp"

#include <pthread.h>

#include <csignal>
#include <utility>
#include "core/base/sys.hpp"

namespace rs::guest {
namespace {

constinit std::atomic<pid_t> cached_process_id{0};

}  // namespace

constinit thread_local ThreadState this_thread __attribute__((tls_model("initial-exec"))){};

void change_mask(int how, std::uint64_t mask, std::uint64_t* old_mask) {
    sys::call(SYS_rt_sigprocmask, how, &mask, old_mask, sizeof mask);
}

void deliver_deferred_signals() {
    ThreadState& thread = this_thread;
    if (thread.critical_depth != 0) return;
    // The handlers may make calls of their own, or never return.
    const std::uint64_t unblock = std::exchange(thread.signals_to_unblock, 0);
    const std::uint64_t* wait_mask = std::exchange(thread.wait_mask, nullptr);
    thread.deferred_signals = 0;
    thread.deferred_without_restart = false;
    if (wait_mask == nullptr) {
        change_mask(SIG_UNBLOCK, unblock);
        return;
    }
    std::uint64_t outer = 0;
    change_mask(SIG_SETMASK, *wait_mask, &outer);
    change_mask(SIG_SETMASK, outer & ~unblock);
}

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
    // A handler that left by a jump, or forked a child that lives on inside it, never cleared its
    // mark. Its frame is then not above ours, or its signal is no longer blocked.
    constexpr std::uintptr_t deepest_handler = 256 << 10;
    const auto mark = reinterpret_cast<std::uintptr_t>(this_thread.handler_frame);
    if (mark - reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) >= deepest_handler)
        return false;
    std::uint64_t blocked = 0;
    change_mask(SIG_BLOCK, 0, &blocked);
    return (this_thread.handler_blocks & ~blocked) == 0;
}

[[gnu::hot]] pid_t process_id() {
    pid_t id = cached_process_id.load(std::memory_order_relaxed);
    if (id == 0) {
        id = sys::call_int(SYS_getpid);
        cached_process_id.store(id, std::memory_order_relaxed);
    }
    return id;
}

[[gnu::hot]] void forget_parent_process() {
    cached_process_id = 0;
    for (HeldSignal& held : this_thread.held_signals) held.number = 0;
    this_thread.may_be_vfork_child = false;
}

[[gnu::hot]] bool in_vfork_child() {
    if (BOOST_LIKELY(!this_thread.may_be_vfork_child)) return false;
    if (sys::call(SYS_getpid) != process_id()) return true;
    this_thread.may_be_vfork_child = false;
    return false;
}

}  // namespace rs::guest
