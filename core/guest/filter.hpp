// A seccomp filter that the process started under. It cannot be read, only tried.
#pragma once

namespace rs::guest {

// Whether the system calls that a lane needs would at worst fail. The first call under a filter
// tries them in a child process. Call with neither lock of fd.hpp held.
bool lanes_are_survivable();
// The same, but false in place of a trial.
bool lanes_are_known_survivable();
// Whether those two have found no filter, so that a call which they do not try is safe too.
bool is_known_unfiltered();

}  // namespace rs::guest
