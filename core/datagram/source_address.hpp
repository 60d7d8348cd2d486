#pragma once

#include "core/base/address.hpp"

namespace rs::datagram {

// The address, with port 0, that datagrams to `peer` leave from on a socket that is bound to
// `bound`. Empty if there is no route, or `peer` is not a single host.
base::Address source_address(const base::Address& bound, const base::Address& peer);

bool is_multicast(const base::Address& address);

}  // namespace rs::datagram
