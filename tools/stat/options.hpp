#pragma once

#include <optional>
#include <vector>

namespace rs::tools {

struct Options {
    enum class Format { table, json, prometheus };

    std::vector<int> pids;
    Format format = Format::table;
    std::optional<double> watch_seconds;
    unsigned count = 0;                // reports to print under --watch; 0 means no end
    std::optional<bool> switches_off;  // true for --off, and false for --on
};

// Exits after --help, --version or a mistake.
Options parse_options(int argc, char** argv);

}  // namespace rs::tools
