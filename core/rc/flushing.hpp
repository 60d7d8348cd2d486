// Closed connections that still have bytes to deliver. The kernel would go on sending them after
// the process has gone; we cannot, so exit waits for them.
#pragma once

namespace rs::rc::flushing {

// Any thread, under any lock.
void begin();
void made_progress();
void end();

// Call once with no lock held, before any begin().
void enrol();

}  // namespace rs::rc::flushing
