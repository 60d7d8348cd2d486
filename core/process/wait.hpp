// The loop that poll, select and epoll share.
#pragma once

#include <csignal>

#include "core/base/tuning.hpp"
#include "core/guest/signals.hpp"
#include "core/reactor/service.hpp"
#include "core/reactor/spinner.hpp"
#include "core/socket/socket.hpp"

namespace rs::process {

struct WaitLimits {
    const timespec* timeout;  // null means none
    const sigset_t* mask;
};

// What is ready as a wait begins.
template <typename Source>
BOOST_FORCEINLINE int first_look(Source& source, base::Time start, bool is_last) {
    using reactor::InboxPace;
    // A FIN may be waiting for the service thread, which a busy caller mostly leaves to it.
    const bool pumps = !InboxPace::busy() || InboxPace::due(start);
    if (pumps) reactor::pump_inbox();
    int count = source.look(start, true);
    if (count == 0 && is_last && !pumps && reactor::pump_inbox()) count = source.look(start, true);
    if (count == 0 && is_last && reactor::Spinner::let_kernel_threads_run())
        count = source.look(start, false);
    return count;
}

// Waits until `source` has something to report, or gives Socket::restart. Call inside a Critical
// section. A Source has:
//
//   int look(Time, bool at_kernel)   how many are ready, or -errno. If a lane is, it asks the
//                                    kernel in any case, so as to leave out nothing earlier.
//   bool kernel_answered()           whether the last look found a kernel descriptor ready
//   Prospect prospect()
//   int sleep(Time deadline, mask)   arms, looks and sleeps; like look(), and may return 0 early
//   bool sleeps_first(Time)          whether to save the first look's two system calls, since a
//                                    sleep is sure to follow. That must then leave nothing out.
template <typename Source>
int wait_for(Source& source, const WaitLimits& limits) {
    using reactor::InboxPace;
    const base::Time start = base::now();
    const base::Time deadline =
        limits.timeout != nullptr ? start + base::to_duration(*limits.timeout) : base::never;

    guest::MaskInForce mask;
    // A masked signal that we took while spinning counts as having come before the call.
    const auto sleep = [&] {
        return mask.begin(limits.mask) ? source.sleep(deadline, limits.mask) : Socket::restart;
    };
    const bool slept = deadline != start && source.sleeps_first(start);
    int count = slept ? sleep() : 0;
    if (count == 0) count = first_look(source, slept ? base::now() : start, deadline == start);
    if (count == 0 && limits.mask != nullptr && deadline != start && guest::signals_are_due(start))
        count = guest::let_signals_in(*limits.mask);

    base::Time kernel_seen = start;
    reactor::Spinner spinner;
    while (count == 0) {
        if (guest::interrupted(limits.mask)) {
            count = -EINTR;
        } else if (deadline != start && spinner.again(deadline, source.prospect())) {
            const bool at_kernel = spinner.recently() - kernel_seen >= tuning::kernel_interval;
            if (at_kernel) kernel_seen = spinner.recently();
            count = source.look(spinner.recently(), at_kernel);
        } else if (deadline != base::never && base::now() >= deadline) {
            if (limits.mask != nullptr) count = guest::let_signals_in(*limits.mask);
            break;
        } else {
            count = sleep();
        }
    }
    // What became ready before the signal counts first, and a FIN may still be in the inbox. But
    // one that only the mask has let in is this thread's by now, and only EINTR runs its handler.
    if (BOOST_UNLIKELY(count == -EINTR) &&
        guest::this_thread.deferred_signals == guest::this_thread.signals_to_unblock) {
        reactor::pump_inbox();
        if (const int ready = source.look(base::now(), true); ready > 0) count = ready;
    }
    count > 0 && !source.kernel_answered() ? InboxPace::lanes_answered() : InboxPace::end_streak();
    if (count == -EINTR && limits.mask != nullptr && guest::interrupted(limits.mask)) {
        guest::this_thread.wait_mask = guest::kernel_mask(limits.mask);
    }
    return count;
}

}  // namespace rs::process
