#pragma once

#include <cstdint>
#include <string>

namespace rs::fabric {

struct Options {
    // Empty on the host that waits.
    std::string host;
    // Empty for every address.
    std::string bind;
    std::uint16_t port = 7470;
    double seconds = 1;
    unsigned wait = 30;
};

// Exits after --help, --version or a mistake.
Options parse_options(int argc, char** argv);

}  // namespace rs::fabric
