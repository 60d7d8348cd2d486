#pragma once

#include <netinet/in.h>
#include <netinet/ip.h>

#include <cstdint>

#include "core/base/sys.hpp"

namespace rs::base {

// How a socket's options mark its packets.
struct Marking {
    static Marking of(int socket, int family) {
        const bool v4 = family == AF_INET;
        int tos = 0;
        int priority = 0;
        sys::get_option(socket, v4 ? IPPROTO_IP : IPPROTO_IPV6, v4 ? IP_TOS : IPV6_TCLASS, tos);
        sys::get_option(socket, SOL_SOCKET, SO_PRIORITY, priority);
        return {static_cast<std::uint8_t>(tos & IPTOS_DSCP_MASK), priority};
    }
    bool operator==(const Marking& other) const = default;

    std::uint8_t traffic_class = 0;  // IP_TOS; 0 leaves the host's default for RDMA
    int priority = 0;                // SO_PRIORITY
};

}  // namespace rs::base
