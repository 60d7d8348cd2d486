// --off and --on. core/status/off_switch.hpp has the mechanism.
#pragma once

#include <string>
#include <vector>

namespace rs::tools {

struct Switching {
    std::string report;  // a line for each process
    std::vector<std::string> problems;
};

// For every process that we may see and switch, if `pids` is empty. Waits for lanes to return.
Switching switch_lanes(const std::vector<int>& pids, bool off);

}  // namespace rs::tools
