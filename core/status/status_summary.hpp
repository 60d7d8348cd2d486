// The totals that --stats prints.
#pragma once

#include <cstdint>

#include "core/status/figures.hpp"

namespace rs::status {

// `lane` is the latest that the socket used, or the kernel.
void add_to_summary(const Figures& figures, Path lane, std::uint64_t kernel_bytes);

// Prints the --stats summary, if it was asked for. Called once at exit, after every retire().
// `refusal` is why none of the program's sockets can have a lane, if that is so.
void print_summary(Reason refusal);

}  // namespace rs::status
