// A seccomp filter that the process started under. It cannot be read, only tried, unless the
// program that installed it had the library too.
#pragma once

#include <linux/filter.h>

namespace rs::guest {

// Whether the system calls that a lane needs would at worst fail. The first call under a filter
// tries them in a child process. Call with neither lock of fd.hpp held.
bool lanes_are_survivable();
// The same, but false in place of a trial.
bool lanes_are_known_survivable();
// Whether those two have found no filter, so that a call which they do not try is safe too.
bool is_known_unfiltered();

// Before the program installs a filter. If that kills for a call of ours, the programs that are
// started under it are warned: even their trial could be fatal.
void warn_heirs_of(const sock_fprog& filter);
// Whether this program started with that warning.
bool was_warned_of_filter();

}  // namespace rs::guest
