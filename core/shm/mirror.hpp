// The TCP socket at the other end of a connection within one host.
#pragma once

#include <cstdint>
#include <optional>

#include "core/base/address.hpp"

namespace rs::shm {

struct Mirror {
    std::uint64_t inode = 0;  // 0 until it has been accepted
    std::uint32_t unread = 0;
    std::uint64_t traffic = 0;               // bytes received and acknowledged
    std::optional<std::uint16_t> options{};  // INET_DIAG_SOCKOPT, from Linux 5.10
    int domain = 0;                          // with those
};

// A quick look misses a socket that is bound to a device.
enum class Effort : std::uint8_t { quick, thorough };

// Returns 0, -ENOENT if this network namespace has no such established socket, or another -errno.
int find_mirror(const base::Address& local, const base::Address& peer, Effort effort,
                Mirror& mirror);

// How many connections have this address as their own, or -errno. It is slow.
int count_connections_from(const base::Address& local);

}  // namespace rs::shm
