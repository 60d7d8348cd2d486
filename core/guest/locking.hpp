// mlockall, without charging the program for our memory.
#pragma once

namespace rs::guest {

// `result` is what the program's call gave: 0 or -errno. Returns what it would have without us.
int after_locking_all(int flags, int result);

}  // namespace rs::guest
