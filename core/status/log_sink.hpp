// Where the log goes. Writing it never raises a signal, and drops what it would have to wait for.
#pragma once

#include <cstddef>

namespace rs::status {

// Writes to RS_LOG_FILE. Without one, or if that fails, it writes to stderr, as long as that is
// still the file that the program started with.
void write_log(const char* text, std::size_t length);

// The process may be about to lose the right or the way to open RS_LOG_FILE, so this holds it open.
// With no lock held.
void hold_log_open();
// For a program that needs the descriptor.
void let_log_go();

}  // namespace rs::status
