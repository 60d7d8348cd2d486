#pragma once

#include "core/os/address.hpp"

namespace rs::datagram {

// The address, with port 0, that datagrams to `peer` leave from on a socket that is bound to
// `bound`. Empty if there is no route, or `peer` is not a single host.
os::Address source_address(const os::Address& bound, const os::Address& peer);

bool is_multicast(const os::Address& address);

}  // namespace rs::datagram
