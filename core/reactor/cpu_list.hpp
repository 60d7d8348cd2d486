// Sets of CPUs as sysfs lists them, such as "0-3,8".
#pragma once

#include <sched.h>

#include <string_view>

namespace rs::reactor {

cpu_set_t parse_cpu_list(std::string_view text);
// These are empty if the kernel's file cannot be read.
cpu_set_t online_cpus();
cpu_set_t cpus_in_package_of(int cpu);

}  // namespace rs::reactor
