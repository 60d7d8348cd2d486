// The loop that poll, select and epoll share.
#pragma once

#include <csignal>

#include "core/os/service.hpp"
#include "core/os/signals.hpp"
#include "core/os/spinner.hpp"

namespace rs::process {

struct WaitLimits {
    const timespec* timeout;  // null means none
    const sigset_t* mask;
};

// Waits until `source` has something to report. Call inside a Critical section. A Source has:
//
//   int look(Time, bool at_kernel)   how many are ready, or -errno
//   bool kernel_answered()           whether the last look found a kernel descriptor ready
//   bool worth_spinning()
//   int sleep(Time deadline, mask)   arms, looks and sleeps; like look(), and may return 0 early
template <typename Source>
int wait_for(Source& source, const WaitLimits& limits) {
    using os::KernelPace;
    const os::Time start = os::now();
    const os::Time deadline =
        limits.timeout != nullptr ? start + os::to_duration(*limits.timeout) : os::never;
    const auto look = [&source](os::Time time, bool at_kernel) {
        const int count = source.look(time, at_kernel);
        if (at_kernel) KernelPace::looked(source.kernel_answered());
        return count;
    };

    // A doorbell or a FIN may be waiting for the service thread, which a busy caller leaves to it.
    const bool thorough = !KernelPace::busy();
    if (thorough) os::pump_inbox();
    int count = look(start, thorough || KernelPace::due(start));
    if (count == 0 && !thorough && deadline == start) {
        KernelPace::looked(true);
        os::pump_inbox();
        count = look(start, true);
    }

    os::Spinner spinner;
    for (bool slept = false; count == 0;) {
        if (os::interrupted(limits.mask)) {
            count = -EINTR;
        } else if (deadline != start && source.worth_spinning() && spinner.again(deadline)) {
            count = look(spinner.recently(), KernelPace::due(spinner.recently()));
        } else if (deadline != os::never && (slept || limits.mask == nullptr) &&
                   os::now() >= deadline) {
            break;
        } else {
            // With a mask, at least once: a signal that it unblocks may be pending.
            count = source.sleep(deadline, limits.mask);
            KernelPace::looked(source.kernel_answered());
            slept = true;
        }
    }
    if (count > 0 && !source.kernel_answered()) KernelPace::lanes_answered();
    if (count == -EINTR && limits.mask != nullptr && os::interrupted(limits.mask)) {
        os::this_thread.wait_mask = os::kernel_mask(limits.mask);
    }
    return count;
}

}  // namespace rs::process
