// The program's signal handlers run through a trampoline, which holds a signal back while the
// thread is in a Critical section, by blocking it and queueing it again.
#pragma once

#include <csignal>
#include <cstdint>

#include "core/base/clock.hpp"
#include "core/guest/thread.hpp"

namespace rs::guest {

using SigactionCall = int (*)(int, const struct sigaction*, struct sigaction*);
using PlainHandler = void (*)(int);

// sigaction(), with libc's result and errno.
int change_signal_action(SigactionCall next, int signal, const struct sigaction* action,
                         struct sigaction* old_action);

// After signal() or one of its kin has installed a handler behind our back and returned `previous`:
// wraps the new handler, and returns the program's view of the previous one.
PlainHandler rewrap_signal(SigactionCall next, int signal, PlainHandler previous);

// Gives the kernel the program's own actions, and returns the mask of the signals that had ours.
std::uint64_t unwrap_signals(SigactionCall next);

// From now on SIGSEGV and SIGBUS come through the trampoline too, unless they are ignored, and also
// if the program has no handler: see bad_buffer.hpp. Does nothing until `next_sigaction` is set.
void catch_memory_faults();
inline constinit std::atomic<bool> catches_memory_faults{false};
inline constinit std::atomic<SigactionCall> next_sigaction{nullptr};

// Held across a change to the action of `signal`, against catch_memory_faults().
class ActionChange {
public:
    explicit ActionChange(int signal);
    ~ActionChange() noexcept(false);
    ActionChange(const ActionChange&) = delete;
    ActionChange& operator=(const ActionChange&) = delete;

private:
    bool locks_;
};

// The first word of a sigset_t is the kernel's mask.
inline const std::uint64_t* kernel_mask(const sigset_t* mask) {
    return reinterpret_cast<const std::uint64_t*>(mask);
}

// Whether a handler is waiting to run that should end a wait made under `mask`, if any.
inline bool interrupted(const sigset_t* mask = nullptr) {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return (this_thread.deferred_signals & ~(mask != nullptr ? *kernel_mask(mask) : 0)) != 0;
}

// Keeps a wait's mask in force between its sleeps, so that the kernel gives those signals to
// another thread.
class MaskInForce {
public:
    MaskInForce() = default;
    ~MaskInForce() {
        if (BOOST_UNLIKELY(added_ != 0)) change_mask(SIG_UNBLOCK, added_);
    }
    MaskInForce(const MaskInForce&) = delete;
    MaskInForce& operator=(const MaskInForce&) = delete;

    // Before each sleep. False if this thread has one of them already.
    bool begin(const sigset_t* mask) {
        if (BOOST_LIKELY(mask == nullptr) || *kernel_mask(mask) == 0) return true;
        if (!std::exchange(has_begun_, true)) {
            std::uint64_t before = 0;
            change_mask(SIG_BLOCK, *kernel_mask(mask), &before);
            added_ = *kernel_mask(mask) & ~before;
        }
        std::atomic_signal_fence(std::memory_order_seq_cst);
        return (this_thread.deferred_signals & *kernel_mask(mask)) == 0;
    }

private:
    std::uint64_t added_ = 0;
    bool has_begun_ = false;
};

// For a wait under `mask` that may not sleep: admits, as a sleep would, the signals that only the
// mask unblocks. Returns 0, or -EINTR if one came.
int let_signals_in(const sigset_t& mask);
// True now and then, for a thread whose waits are all answered while they spin.
bool signals_are_due(base::Time time);

}  // namespace rs::guest
