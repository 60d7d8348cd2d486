#pragma once

#include "config/settings.hpp"
#include "core/base/ref.hpp"
#include "core/socket/socket.hpp"

namespace rs::datagram {

// `fd` is a fresh kernel UDP socket. policy.handshake selects auto or native. Empty if memory is
// short.
base::Ref<Socket> create(int fd, int domain, const config::Policy& policy);

}  // namespace rs::datagram
