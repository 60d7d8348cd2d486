// What goes into a path beside its addresses.
#pragma once

#include <cstdint>

#include "core/verbs/cm.hpp"

namespace rs::verbs {

// How a socket's options mark its packets.
struct Marking {
    static Marking of(int socket, int family);
    bool operator==(const Marking& other) const = default;

    // Before the route is resolved.
    void tell(CmId& id) const;
    void apply(const Device& device, ibv_ah_attr& path) const;

    std::uint8_t traffic_class = 0;  // IP_TOS; 0 leaves the host's default for RDMA
    int priority = 0;                // SO_PRIORITY
};

// As RDMA_OPTION_IB_PATH takes it.
ibv_path_data to_path_data(const ibv_sa_path_rec& route);

}  // namespace rs::verbs
