#include "core/guest/signals.hpp"

#include <ucontext.h>

#include <cstring>
#include <utility>

#include "core/base/sys.hpp"

namespace rs::guest {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

// A handler's address with the two flags that the trampoline takes over, changed in one store.
constexpr std::uint64_t wants_info = 1ULL << 63;
constexpr std::uint64_t resets = 1ULL << 62;
constinit std::atomic<std::uint64_t> handlers[NSIG]{};

Handler handler_of(std::uint64_t entry) {
    return reinterpret_cast<Handler>(entry & ~(wants_info | resets));
}

struct KernelAction {
    std::uintptr_t handler;
    unsigned long flags;
    std::uintptr_t restorer;
    std::uint64_t mask;
};

// A fault cannot wait: returning would only repeat it.
bool is_fault(int signal) {
    return signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE || signal == SIGILL ||
           signal == SIGTRAP || signal == SIGSYS;
}

// A real-time signal that is queued again comes behind those of its number that were waiting. So it
// is also held here, and each delivery swaps with the one that is held, until the marked copy
// comes.
constexpr int copy_mark = 0x72737072;  // as si_errno
constexpr int first_queued_signal = 32;

HeldSignal* find_held(int number) {
    for (HeldSignal& held : this_thread.held_signals) {
        if (held.number == number) return &held;
    }
    return nullptr;
}

void queue_again(int signal, siginfo_t* info) {
    HeldSignal* held =
        signal >= first_queued_signal && find_held(signal) == nullptr ? find_held(0) : nullptr;
    if (held != nullptr) {
        std::memcpy(held, info, sizeof *held);
        info->si_errno = copy_mark;
    }
    const long result = sys::call(SYS_rt_tgsigqueueinfo, sys::call(SYS_getpid),
                                  sys::call(SYS_gettid), signal, info);
    if (result < 0 && held != nullptr) held->number = 0;
}

void keep_order(int signal, siginfo_t* info) {
    HeldSignal* held = find_held(signal);
    if (held == nullptr) return;
    const HeldSignal due = *held;
    std::memcpy(held, info, sizeof *held);
    if (info->si_errno == copy_mark) held->number = 0;
    std::memcpy(info, &due, sizeof due);
}

void defer(int signal, siginfo_t* info, ucontext_t* context) {
    ThreadState& thread = this_thread;
    const std::uint64_t bit = 1ULL << (signal - 1);
    change_mask(SIG_BLOCK, ~0ULL);  // until this trampoline returns
    queue_again(signal, info);

    // Inside ppoll, the context holds the mask from before the call, which may block it already.
    auto& saved_mask = *reinterpret_cast<std::uint64_t*>(&context->uc_sigmask);
    thread.signals_to_unblock |= bit & ~saved_mask;
    saved_mask |= bit;
    thread.deferred_signals |= bit;

    KernelAction action{};
    sys::call(SYS_rt_sigaction, signal, nullptr, &action, sizeof action.mask);
    if ((action.flags & SA_RESTART) == 0) thread.deferred_without_restart = true;

    thread.sleep_time = {};
    if (thread.sleep_word != nullptr) thread.sleep_word->store(0, std::memory_order_relaxed);
    const std::uint64_t one = 1;
    if (thread.sleep_event != nullptr) sys::call(SYS_write, *thread.sleep_event, &one, sizeof one);
}

// Like the kernel, it passes three arguments to a handler that may take one.
#ifdef __clang__
[[clang::no_sanitize("function")]]
#endif
void trampoline(int signal, siginfo_t* info, void* context) {
    if (this_thread.critical_depth != 0) {
        defer(signal, info, static_cast<ucontext_t*>(context));
        return;
    }
    keep_order(signal, info);
    const std::uint64_t entry = handlers[signal].load(std::memory_order_acquire);
    if ((entry & resets) != 0) {
        const KernelAction by_default{};
        sys::call(SYS_rt_sigaction, signal, &by_default, nullptr, sizeof by_default.mask);
    }
    const void* outer = std::exchange(this_thread.handler_frame, __builtin_frame_address(0));
    handler_of(entry)(signal, info, context);
    this_thread.handler_frame = outer;
}

bool needs_wrapping(int signal, const struct sigaction& action) {
    return !is_fault(signal) && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN &&
           action.sa_sigaction != trampoline;
}

}  // namespace

int change_signal_action(SigactionCall next, int signal, const struct sigaction* action,
                         struct sigaction* old_action) {
    if (signal <= 0 || signal >= NSIG) return next(signal, action, old_action);
    const std::uint64_t previous = handlers[signal].load(std::memory_order_acquire);

    struct sigaction wrapped {};
    if (action != nullptr && needs_wrapping(signal, *action) && !in_vfork_child()) {
        handlers[signal].store(reinterpret_cast<std::uint64_t>(action->sa_sigaction) |
                                   ((action->sa_flags & SA_SIGINFO) != 0 ? wants_info : 0) |
                                   ((action->sa_flags & SA_RESETHAND) != 0 ? resets : 0),
                               std::memory_order_release);
        wrapped = *action;
        wrapped.sa_sigaction = trampoline;
        // The kernel would reset the handler at a delivery that we then defer.
        wrapped.sa_flags = static_cast<int>((action->sa_flags | SA_SIGINFO) & ~SA_RESETHAND);
        action = &wrapped;
    }
    const int result = next(signal, action, old_action);
    if (result == 0 && old_action != nullptr && old_action->sa_sigaction == trampoline) {
        old_action->sa_sigaction = handler_of(previous);
        if ((previous & wants_info) == 0) old_action->sa_flags &= ~SA_SIGINFO;
        if ((previous & resets) != 0) old_action->sa_flags |= static_cast<int>(SA_RESETHAND);
    }
    return result;
}

PlainHandler rewrap_signal(SigactionCall next, int signal, PlainHandler previous) {
    if (previous == SIG_ERR) return previous;
    if (reinterpret_cast<void*>(previous) == reinterpret_cast<void*>(trampoline)) {
        previous =
            reinterpret_cast<PlainHandler>(reinterpret_cast<void*>(handler_of(handlers[signal])));
    }
    struct sigaction action {};
    if (next(signal, nullptr, &action) == 0 && needs_wrapping(signal, action)) {
        change_signal_action(next, signal, &action, nullptr);
    }
    return previous;
}

}  // namespace rs::guest
