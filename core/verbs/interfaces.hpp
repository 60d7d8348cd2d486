// The host's network interfaces and routes, as far as the CM does not know them.
#pragma once

#include <net/if.h>

#include <array>
#include <vector>

#include "core/base/address.hpp"

namespace rs::verbs {

// What a socket is tied to by SO_BINDTODEVICE or SO_BINDTOIFINDEX. By default, every interface.
class Interface {
public:
    static Interface of(int fd);

    [[nodiscard]] bool is_any() const { return name_[0] == 0; }
    // These two call malloc. The first returns 0 or -errno.
    int addresses(std::vector<base::Address>& found) const;
    [[nodiscard]] bool has(const base::Address& address) const;

private:
    std::array<char, IFNAMSIZ> name_{};
};

// The address, with port 0, that packets to `peer` leave from on a socket that is bound to `bound`.
// Empty if there is no route, or `peer` is not a single host.
base::Address source_address(const base::Address& bound, const base::Address& peer);
// The payload of a RoCE packet that fits the kernel's route, or SIZE_MAX if that is not known. The
// CM looks only at the interface, and such a packet is never fragmented. Call it as
// api().roce_room.
std::size_t read_roce_room(const base::Address& local, const base::Address& peer);
// connect(2), as api().connect_tcp. Returns 0 or -errno.
int connect_tcp_socket(int socket, const base::Address& peer);

}  // namespace rs::verbs
