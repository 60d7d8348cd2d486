// Closed connections that still have bytes to deliver. The kernel would go on sending them after
// the process has gone; we cannot, so exit waits for them.
#pragma once

#include <chrono>

namespace rs::rc::flushing {

// How long a process that is ending waits for a peer that takes nothing.
inline constexpr std::chrono::seconds patience{10};

// Any thread, under any lock.
void begin();
void made_progress();
void end();

// Call once with no lock held, before any begin().
void enrol();

}  // namespace rs::rc::flushing
