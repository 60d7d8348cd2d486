// The calls that install signal handlers.
#include "core/guest/signals.hpp"

#include "preload/entry.hpp"

using namespace rs;
using guest::PlainHandler;

RS_HOOK(int, sigaction,
        (int number, const struct sigaction* action, struct sigaction* old_action)) {
    return guest::change_signal_action(real::sigaction.pointer(), number, action, old_action);
}

#define RS_INSTALLS_HANDLER(name)                                      \
    RS_HOOK(PlainHandler, name, (int number, PlainHandler handler)) {  \
        return guest::rewrap_signal(real::sigaction.pointer(), number, \
                                    real::name(number, handler));      \
    }
RS_INSTALLS_HANDLER(signal)
RS_INSTALLS_HANDLER(bsd_signal)
RS_INSTALLS_HANDLER(ssignal)
RS_INSTALLS_HANDLER(sysv_signal)
RS_INSTALLS_HANDLER(__sysv_signal)
RS_INSTALLS_HANDLER(sigset)
