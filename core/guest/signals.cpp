#include "core/guest/signals.hpp"

#include <ucontext.h>

#include <cstring>
#include <utility>

#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/bad_buffer.hpp"
#include "core/guest/fork.hpp"

namespace rs::guest {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

// A handler's address with the flags that the trampoline needs, changed in one store.
constexpr std::uint64_t wants_info = 1ULL << 63;
constexpr std::uint64_t resets = 1ULL << 62;
constexpr std::uint64_t nests = 1ULL << 61;
constinit std::atomic<std::uint64_t> handlers[NSIG]{};

Handler handler_of(std::uint64_t entry) {
    return reinterpret_cast<Handler>(entry & ~(wants_info | resets | nests));
}

struct KernelAction {
    std::uintptr_t handler;
    unsigned long flags;
    std::uintptr_t restorer;
    std::uint64_t mask;
};

constinit PerProcess<Mutex> memory_fault_mutex;

bool is_memory_fault(int signal) {
    return signal == SIGSEGV || signal == SIGBUS;
}

KernelAction action_of(int signal) {
    KernelAction action{};
    sys::call(SYS_rt_sigaction, signal, nullptr, &action, sizeof action.mask);
    return action;
}

long set_action(int signal, const KernelAction& action) {
    return sys::call(SYS_rt_sigaction, signal, &action, nullptr, sizeof action.mask);
}

// For SA_RESETHAND, which leaves the flags and the mask as the program set them.
void reset_handler(int signal, std::uint64_t entry) {
    KernelAction action = action_of(signal);
    action.handler = 0;
    action.flags |= SA_RESETHAND;
    if ((entry & wants_info) == 0) action.flags &= ~SA_SIGINFO;
    set_action(signal, action);
}

// A fault cannot wait: returning would only repeat it. The same signal from a process can.
bool is_fault(int signal, const siginfo_t& info) {
    return info.si_code > 0 && (is_memory_fault(signal) || signal == SIGFPE || signal == SIGILL ||
                                signal == SIGTRAP || signal == SIGSYS);
}

// A new child still has its parent's sockets and descriptors, until our fork handler has run.
bool must_wait() {
    return this_thread.critical_depth != 0 ||
           (this_thread.is_forking && sys::call(SYS_getpid) != process_id());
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

long send_to_self(int signal, siginfo_t* info) {
    return sys::call(SYS_rt_tgsigqueueinfo, sys::call(SYS_getpid), sys::call(SYS_gettid), signal,
                     info);
}

// Past RLIMIT_SIGPENDING the kernel takes only what looks like a kill(), and drops its details. So
// it stands for the marked copy.
void send_bare(int signal) {
    siginfo_t bare{};
    bare.si_code = SI_USER;
    bare.si_errno = copy_mark;
    send_to_self(signal, &bare);
}

void queue_again(int signal, siginfo_t* info) {
    HeldSignal* held =
        signal >= first_queued_signal && find_held(signal) == nullptr ? find_held(0) : nullptr;
    if (held != nullptr) {
        std::memcpy(held, info, sizeof *held);
        info->si_errno = copy_mark;
    }
    if (send_to_self(signal, info) < 0) send_bare(signal);
}

void keep_order(int signal, siginfo_t* info) {
    HeldSignal* held = find_held(signal);
    if (held == nullptr) return;
    const HeldSignal due = *held;
    std::memcpy(held, info, sizeof *held);
    const bool is_bare = info->si_code == SI_USER && info->si_pid == 0;
    if (info->si_errno == copy_mark || is_bare) held->number = 0;
    std::memcpy(info, &due, sizeof due);
}

void trampoline(int signal, siginfo_t* info, void* argument);

// The kernel stacks the frames of signals that come together, and only the last to run has the
// program's own mask.
bool is_stacked(const ucontext_t& context) {
#ifdef __x86_64__
    const auto interrupted = static_cast<std::uintptr_t>(context.uc_mcontext.gregs[REG_RIP]);
#else
    const std::uintptr_t interrupted = context.uc_mcontext.pc;
#endif
    return interrupted == reinterpret_cast<std::uintptr_t>(trampoline);
}

void defer(int signal, siginfo_t* info, ucontext_t* context) {
    ThreadState& thread = this_thread;
    const std::uint64_t bit = 1ULL << (signal - 1);
    change_mask(SIG_BLOCK, ~0ULL);  // until this trampoline returns
    queue_again(signal, info);

    // Inside ppoll, the context holds the mask from before the call, which may block it already.
    auto& saved_mask = *reinterpret_cast<std::uint64_t*>(&context->uc_sigmask);
    thread.deferred_signals |= bit;
    if (!is_stacked(*context)) thread.signals_to_unblock |= thread.deferred_signals & ~saved_mask;
    saved_mask |= thread.deferred_signals;

    if ((action_of(signal).flags & SA_RESTART) == 0) thread.deferred_without_restart = true;

    thread.sleep_time = {};
    if (thread.sleep_word != nullptr) thread.sleep_word->store(0, std::memory_order_relaxed);
    const std::uint64_t one = 1;
    if (thread.sleep_event != nullptr) sys::call(SYS_write, *thread.sleep_event, &one, sizeof one);
}

// The process dies as the trampoline returns, with the registers and the siginfo of the fault.
void die_by_default(int signal, siginfo_t* info, ucontext_t* context) {
    if (set_action(signal, {}) == 0) return queue_again(signal, info);
    // A seccomp filter has refused. The kernel kills for a fault that is blocked.
    sigaddset(&context->uc_sigmask, signal);
}

// Like the kernel, it passes three arguments to a handler that may take one.
#ifdef __clang__
[[clang::no_sanitize("function")]]
#endif
void trampoline(int signal, siginfo_t* info, void* argument) {
    auto* context = static_cast<ucontext_t*>(argument);
    const bool fault = is_fault(signal, *info);
    if (fault && is_memory_fault(signal)) throw_if_bad_buffer(*info, *context);
    const std::uint64_t entry = handlers[signal].load(std::memory_order_acquire);
    if (handler_of(entry) == nullptr) return die_by_default(signal, info, context);
    if (!fault && must_wait()) return defer(signal, info, context);
    keep_order(signal, info);
    if ((entry & resets) != 0) reset_handler(signal, entry);
    // Language runtimes take faults as a matter of course, and seldom return from them.
    if (fault) return handler_of(entry)(signal, info, context);
    ++this_thread.handlers_run;
    const void* outer = std::exchange(this_thread.handler_frame, __builtin_frame_address(0));
    const std::uint64_t outer_blocks =
        std::exchange(this_thread.handler_blocks, (entry & nests) != 0 ? 0 : 1ULL << (signal - 1));
    handler_of(entry)(signal, info, context);
    this_thread.handler_blocks = outer_blocks;
    this_thread.handler_frame = outer;
}

bool needs_wrapping(int signal, const struct sigaction& action) {
    if (action.sa_handler == SIG_IGN || action.sa_sigaction == trampoline) return false;
    return is_memory_fault(signal) ? catches_memory_faults.load() : action.sa_handler != SIG_DFL;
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
                                   ((action->sa_flags & SA_RESETHAND) != 0 ? resets : 0) |
                                   ((action->sa_flags & SA_NODEFER) != 0 ? nests : 0),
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

std::uint64_t unwrap_signals(SigactionCall next) {
    const bool caught_faults = catches_memory_faults.exchange(false);
    std::uint64_t signals = 0;
    for (int signal = 1; signal < NSIG; ++signal) {
        if (handlers[signal] == 0 && !(caught_faults && is_memory_fault(signal))) continue;
        if (action_of(signal).handler != reinterpret_cast<std::uintptr_t>(trampoline)) continue;
        struct sigaction action {};
        if (change_signal_action(next, signal, nullptr, &action) == 0)
            next(signal, &action, nullptr);
        signals |= 1ULL << (signal - 1);
    }
    return signals;
}

void catch_memory_faults() {
    const SigactionCall next = next_sigaction;
    if (next == nullptr || catches_memory_faults) return;
    const Foreign foreign;
    const ActionChange change(SIGSEGV);
    catches_memory_faults = true;
    for (const int signal : {SIGSEGV, SIGBUS}) rewrap_signal(next, signal, SIG_DFL);
}

bool signals_are_due(base::Time time) {
    static constinit thread_local base::Time last __attribute__((tls_model("initial-exec"))){};
    if (time - last < tuning::inbox_interval) return false;
    last = time;
    return true;
}

int let_signals_in(const sigset_t& mask) {
    timespec at_once{};
    const long result = sys::call(SYS_ppoll, nullptr, 0, &at_once, &mask, sizeof(std::uint64_t));
    return result == -EINTR ? -EINTR : 0;
}

ActionChange::ActionChange(int signal) : locks_(is_memory_fault(signal)) {
    if (locks_) memory_fault_mutex->lock();
}

ActionChange::~ActionChange() noexcept(false) {
    if (locks_) memory_fault_mutex->unlock();
}

}  // namespace rs::guest
