// The loop that poll, select and epoll share.
#pragma once

#include <csignal>

#include "core/guest/signals.hpp"
#include "core/reactor/service.hpp"
#include "core/reactor/spinner.hpp"

namespace rs::process {

struct WaitLimits {
    const timespec* timeout;  // null means none
    const sigset_t* mask;
};

// Waits until `source` has something to report. Call inside a Critical section. A Source has:
//
//   int look(Time, bool at_kernel)   how many are ready, or -errno
//   bool kernel_answered()           whether the last look found a kernel descriptor ready
//   Prospect prospect()
//   int sleep(Time deadline, mask)   arms, looks and sleeps; like look(), and may return 0 early
template <typename Source>
int wait_for(Source& source, const WaitLimits& limits) {
    using reactor::KernelPace;
    const base::Time start = base::now();
    const base::Time deadline =
        limits.timeout != nullptr ? start + base::to_duration(*limits.timeout) : base::never;
    const auto look = [&source](base::Time time, bool at_kernel) {
        const int count = source.look(time, at_kernel);
        if (at_kernel) KernelPace::looked(source.kernel_answered());
        return count;
    };

    // A doorbell or a FIN may be waiting for the service thread, which a busy caller leaves to it.
    const bool thorough = !KernelPace::busy();
    if (thorough) reactor::pump_inbox();
    int count = look(start, thorough || KernelPace::due(start));
    if (count == 0 && !thorough && deadline == start) {
        KernelPace::looked(true);
        reactor::pump_inbox();
        count = look(start, true);
    }

    reactor::Spinner spinner;
    for (bool slept = false; count == 0;) {
        if (guest::interrupted(limits.mask)) {
            count = -EINTR;
        } else if (deadline != start && spinner.again(deadline, source.prospect())) {
            count = look(spinner.recently(), KernelPace::due(spinner.recently()));
        } else if (deadline != base::never && (slept || limits.mask == nullptr) &&
                   base::now() >= deadline) {
            break;
        } else {
            // With a mask, at least once: a signal that it unblocks may be pending.
            count = source.sleep(deadline, limits.mask);
            KernelPace::looked(source.kernel_answered());
            slept = true;
        }
    }
    if (count > 0 && !source.kernel_answered()) KernelPace::lanes_answered();
    if (count == -EINTR && limits.mask != nullptr && guest::interrupted(limits.mask)) {
        guest::this_thread.wait_mask = guest::kernel_mask(limits.mask);
    }
    return count;
}

}  // namespace rs::process
