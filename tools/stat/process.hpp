// A preloaded process, as /proc shows it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/settings.hpp"
#include "core/status/reason.hpp"

namespace rs::tools {

struct Process {
    int pid = 0;
    std::string directory;                 // "/proc/PID"
    std::string program;                   // any bytes
    std::map<std::uint64_t, int> sockets;  // inode to its lowest descriptor
    std::string board;                     // a path that opens it, or empty
    std::string library;                   // likewise, for its librspreload
    status::Reason refusal{};              // why the library takes no part in it, if so
    bool switched_off = false;
};

std::vector<int> all_pids();

// Empty if it is gone, is not preloaded, or may not be seen; `why_not` then says which.
std::optional<Process> find_process(int pid, std::string& why_not);

// What a library's file says of itself. Empty for 0.1.0, and if it cannot be read.
std::string release_of(const std::string& library);

// What its settings would be if it started now, with the environment that /proc shows.
config::Settings settings_of(const Process& process);

}  // namespace rs::tools
