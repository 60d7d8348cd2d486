#pragma once

namespace rs::guest {

// Starts a detached thread with every signal blocked. Returns 0 or -errno.
int spawn_thread(void* (*function)(void*), void* argument);

// Our first descriptor makes the kernel grow its table, which in a threaded process takes an RCU
// grace period: many milliseconds. This has another thread sit that out, and is false until it has.
bool descriptor_table_is_ready();
// Before the program's first thread, that growth takes only microseconds.
void before_program_thread();

}  // namespace rs::guest
