// The kernel's view of the TCP and UDP sockets in one network namespace.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "config/condition.hpp"
#include "tools/common/tcp_bytes.hpp"

namespace rs::tools {

struct KernelSocket {
    int domain = AF_INET;
    int type = SOCK_STREAM;
    bool listening = false;
    std::string local;
    std::string peer;  // empty if it has none
    config::Ends ends;
    std::optional<Bytes> bytes;  // the kernel keeps no count for UDP
};

using Network = std::map<std::uint64_t, KernelSocket>;

// By inode, as the process at `directory` ("/proc/PID") sees them.
Network read_network(const std::string& directory);

// "10.0.0.1:80" or "[::1]:80". A v4-mapped address is shown as IPv4.
std::string address_text(const in6_addr& host, unsigned port);

}  // namespace rs::tools
