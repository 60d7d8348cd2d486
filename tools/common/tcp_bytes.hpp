// The bytes that the kernel has carried for each TCP socket, from sock_diag.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace rs::tools {

struct Bytes {
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
};

// By inode, in the network namespace of the process at `directory` ("/proc/PID"). Nothing if the
// kernel will not say, or we may not enter that namespace.
std::optional<std::map<std::uint64_t, Bytes>> tcp_bytes(const std::string& directory);

}  // namespace rs::tools
