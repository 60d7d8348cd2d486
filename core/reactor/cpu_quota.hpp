// Under a cgroup's CPU quota, a spin spends time that the program would otherwise have had.
#pragma once

#include <string_view>

namespace rs::reactor {

// Whether a quota could throttle this process, as of the last review.
bool cpu_is_rationed();
// For the service thread. Reads the quota, unless that was done recently.
void review_cpu_quota();

// The tightest quota on a process, in CPUs, or infinity. `membership` is its /proc/PID/cgroup, and
// `root` is where cgroups are mounted.
double cpu_quota(std::string_view membership, std::string_view root);

}  // namespace rs::reactor
