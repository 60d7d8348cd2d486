#pragma once

#include "config/settings.hpp"
#include "core/base/ref.hpp"
#include "core/socket/socket.hpp"

namespace rs::native {

// A stream socket with the native handshake. `fd` is a fresh kernel TCP socket; for the domain
// AF_IB it is an AF_INET6 placeholder, or AF_INET where there is no IPv6. Empty if memory is short.
base::Ref<rs::Socket> create(int fd, int domain, const config::Policy& policy);

// The policy for sockets that rsocket() makes, which no rule governs.
const config::Policy& api_policy();

}  // namespace rs::native
