// The totals that --stats prints.
#pragma once

#include <cstdint>

#include "core/os/status.hpp"

namespace rs::os {

// `lane` is the latest that the socket used, or the kernel.
void add_to_summary(const Figures& figures, Path lane, std::uint64_t kernel_bytes);

}  // namespace rs::os
