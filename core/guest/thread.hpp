// Per-thread state, and the sections of code in which the program's signal handlers wait.
#pragma once

#include <pthread.h>
#include <sys/socket.h>
#include <sys/types.h>

#include <atomic>
#include <boost/config.hpp>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <utility>

namespace rs::guest {

// As much of a siginfo_t as the kernel keeps. Unused while `number` is 0.
struct HeldSignal {
    int number;
    std::byte rest[44];
};

struct ThreadState {
    unsigned critical_depth;
    unsigned whole_calls;            // how many of those sections are a WholeCall's
    std::uint64_t deferred_signals;  // bit n-1: signal n is pending until the section ends
    std::uint64_t signals_to_unblock;
    bool deferred_without_restart;   // one of their handlers lacks SA_RESTART
    const std::uint64_t* wait_mask;  // deferred signals are delivered under this mask, if set
    const void* handler_frame;       // set while one of the program's handlers runs
    std::uint64_t handler_blocks;    // its signal's bit, unless it has SA_NODEFER
    unsigned handlers_run;
    const msghdr* copying;  // see bad_buffer.hpp
    unsigned foreign_depth;
    bool may_be_vfork_child;
    bool is_forking;
    bool is_service;
    bool cancels_at_once;  // the program has chosen asynchronous cancellation
    // A deferred signal overwrites or rings these, so that a sleep about to start ends at once.
    timespec sleep_time;
    std::atomic<std::uint32_t>* sleep_word;
    const int* sleep_event;      // an eventfd
    HeldSignal held_signals[8];  // see keep_order() in signals.cpp
};

extern constinit thread_local ThreadState this_thread __attribute__((tls_model("initial-exec")));

void change_mask(int how, std::uint64_t mask, std::uint64_t* old_mask = nullptr);
// Does nothing inside a Critical section.
[[gnu::cold]] void deliver_deferred_signals();

// While one exists, the program's handlers do not run on this thread. So a handler never finds a
// lock held or a structure half changed, and may make socket calls or leave by a jump.
class Critical {
public:
    Critical() { enter(); }
    ~Critical() noexcept(false) { leave(); }  // a handler may be cancelled
    Critical(const Critical&) = delete;
    Critical& operator=(const Critical&) = delete;

    static void enter() {
        ++this_thread.critical_depth;
        std::atomic_signal_fence(std::memory_order_seq_cst);
    }
    [[gnu::hot]] static void leave() {
        std::atomic_signal_fence(std::memory_order_seq_cst);
        --this_thread.critical_depth;
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (BOOST_UNLIKELY(this_thread.deferred_signals != 0)) deliver_deferred_signals();
    }
};

// A Critical section around a call that has results to store after its waits. A signal ends those
// waits, and as in the kernel its handler runs last, so it may leave by a jump.
class WholeCall {
public:
    WholeCall() { ++this_thread.whole_calls; }
    ~WholeCall() noexcept(false) { --this_thread.whole_calls; }
    WholeCall(const WholeCall&) = delete;
    WholeCall& operator=(const WholeCall&) = delete;

private:
    Critical critical_;
};

// Holds off cancellation in a call of the program's that is no cancellation point.
class NoCancellationPoint {
public:
    NoCancellationPoint() {
        if (is_held_) pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state_);
    }
    ~NoCancellationPoint() { end(); }
    NoCancellationPoint(const NoCancellationPoint&) = delete;
    NoCancellationPoint& operator=(const NoCancellationPoint&) = delete;
    void end() {
        if (std::exchange(is_held_, false)) pthread_setcancelstate(state_, nullptr);
    }

private:
    bool is_held_ = !this_thread.cancels_at_once;
    int state_ = PTHREAD_CANCEL_ENABLE;
};

// Wraps calls into rdma-core that may create or close descriptors. Inside, its sockets are not
// ours, it may close internal descriptors, the thread cannot be cancelled, and errno is restored.
class Foreign {
public:
    Foreign();
    ~Foreign();
    Foreign(const Foreign&) = delete;
    Foreign& operator=(const Foreign&) = delete;

private:
    Critical critical_;
    int cancel_state_ = 0;
    int errno_;
};

// True inside one of the program's signal handlers, where malloc and pthread_create are unsafe.
bool in_signal_handler();

// getpid() without the system call. In a vfork child, the parent's.
pid_t process_id();
// In a forked child.
void forget_parent_process();

// True in a child that shares our memory but not our descriptors.
bool in_vfork_child();

}  // namespace rs::guest
