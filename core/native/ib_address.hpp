// AF_IB addresses. InfiniBand ports take them as they are. On RoCE the kernel refuses them, so the
// GID becomes the IP address that it stands for, and the service id becomes the port.
#pragma once

#include <infiniband/ib.h>
#include <sys/socket.h>

#include <cstdint>
#include <vector>

namespace rs::native {

// An RDMA port of this host, with its first GID.
struct Port {
    bool infiniband = false;
    ib_addr gid{};
    std::uint32_t interface = 0;  // RoCE: the network interface's index
};

// `directory` has the layout of /sys/class.
std::vector<Port> local_ports(const char* directory = "/sys/class");

enum class End : std::uint8_t { local, remote };

// Checks the program's address, and gives the one for the CM. 0 or -errno.
int ib_to_cm(const sockaddr* address, socklen_t length, End end, const std::vector<Port>& ports,
             sockaddr_storage& result);

// The program's view of an address of any family; of an empty one, the wildcard.
sockaddr_ib ib_from_cm(const sockaddr_storage& address);

}  // namespace rs::native
