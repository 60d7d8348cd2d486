// Conversions between the CM's addresses and the program's.
#pragma once

#include <sys/socket.h>

#include "core/base/address.hpp"

namespace rs::native {

sockaddr_storage to_storage(const base::Address& address);
sockaddr_storage wildcard(int family, std::uint16_t port);
// Empty for AF_IB.
base::Address to_ip(const sockaddr_storage& address);

// Writes `name` as getsockname on a socket of `domain` does. 0 or -errno.
int copy_name(const sockaddr_storage& name, int domain, sockaddr* out, socklen_t* length);

}  // namespace rs::native
