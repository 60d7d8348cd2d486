// Under a cgroup's CPU quota, a spin spends time that the program would otherwise have had.
#pragma once

namespace rs::reactor {

// Whether a quota could throttle this process, as of the last review.
bool cpu_is_rationed();
// For the service thread. Reads the quota, unless that was done recently.
void review_cpu_quota();

}  // namespace rs::reactor
