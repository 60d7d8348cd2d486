// The parts of "rsocket-run --check". Each prints its section, and adds what is wrong to Findings.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "config/report.hpp"
#include "tools/common/system.hpp"

namespace rs::tools {

struct Finding {
    std::string problem;
    std::string remedy;
};

using Findings = std::vector<Finding>;

inline void print_heading(const std::string& text) {
    std::printf("\n%s\n", printable(text).c_str());
}

inline void print_item(const std::string& name, const std::string& text) {
    std::printf("  %-16s %s\n", printable(name).c_str(), printable(text).c_str());
}

// Returns whether an RDMA port is usable.
bool check_host(Findings& findings);

// `flags` holds " VARIABLE=--flag" for each variable that rsocket-run set from its command line.
void check_settings(const config::Report& report, const std::string& program,
                    const std::string& flags, bool has_rdma, Findings& findings);

// The file that exec would run for `program`. Empty if there is none.
std::string find_program(const std::string& program);
// The argv of the process that exec would make of it: a script comes after its interpreter.
std::vector<std::string> command_of(const std::string& program);

// What rsocket-run has to do about a program. The values are exit statuses that it knows.
enum class Launch : std::uint8_t { as_usual = 0, without_library = 3, sanitized = 4 };
// Why LD_PRELOAD has no effect on that file, if so.
Launch check_reach(const std::string& path, Findings& findings);

}  // namespace rs::tools
