// The calls that install signal handlers, and that leave them.
#include "core/guest/signals.hpp"

#include "core/base/on_jump.hpp"
#include "preload/entry.hpp"
#include "preload/jump.hpp"

using namespace rs;
using guest::PlainHandler;

namespace {

// Bit n-1: the program set the action of signal n while we took no part.
constinit std::atomic<std::uint64_t> unwrapped_signals{0};

bool wraps(int number, bool changes) {
    if (preload::is_participant()) return true;
    if (changes && number > 0 && number < NSIG) unwrapped_signals |= 1ULL << (number - 1);
    return false;
}

}  // namespace

RS_HOOK(int, sigaction,
        (int number, const struct sigaction* action, struct sigaction* old_action)) {
    if (!wraps(number, action != nullptr)) return real::sigaction(number, action, old_action);
    const guest::ActionChange change(number);
    return guest::change_signal_action(real::sigaction.pointer(), number, action, old_action);
}

void preload::wrap_earlier_handlers() {
    guest::next_sigaction = real::sigaction.pointer();
    const std::uint64_t numbers = unwrapped_signals.exchange(0);
    for (int number = 1; number < NSIG; ++number) {
        if ((numbers >> (number - 1) & 1) != 0)
            guest::rewrap_signal(real::sigaction.pointer(), number, SIG_DFL);
    }
}

void preload::unwrap_handlers() {
    unwrapped_signals |= guest::unwrap_signals(real::sigaction.pointer());
}

#define RS_INSTALLS_HANDLER(name)                                      \
    RS_HOOK(PlainHandler, name, (int number, PlainHandler handler)) {  \
        if (!wraps(number, true)) return real::name(number, handler);  \
        const guest::ActionChange change(number);                      \
        return guest::rewrap_signal(real::sigaction.pointer(), number, \
                                    real::name(number, handler));      \
    }
RS_INSTALLS_HANDLER(signal)
RS_INSTALLS_HANDLER(bsd_signal)
RS_INSTALLS_HANDLER(ssignal)
RS_INSTALLS_HANDLER(sysv_signal)
RS_INSTALLS_HANDLER(__sysv_signal)
RS_INSTALLS_HANDLER(sigset)

#define RS_SWITCHES_CONTEXT(name)                                                   \
    RS_NEXT(int, name, ())                                                          \
    RS_JUMPS(name, ()) {                                                            \
        if (guest::this_thread.handler_frame != nullptr) base::OnJump::leave_all(); \
        return real::name.get();                                                    \
    }
RS_SWITCHES_CONTEXT(setcontext)
RS_SWITCHES_CONTEXT(swapcontext)
