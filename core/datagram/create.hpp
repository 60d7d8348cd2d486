#pragma once

#include <optional>

#include "config/settings.hpp"
#include "core/base/ref.hpp"
#include "core/socket/socket.hpp"

namespace rs::datagram {

// `fd` is a fresh kernel UDP socket. policy.handshake selects auto or native. Empty if memory is
// short.
base::Ref<Socket> create(int fd, int domain, const config::Policy& policy);

// If `fd` is the file that an earlier program has left with a native socket: that socket's inode.
std::optional<ino_t> socket_of_backlog(int fd);
base::Ref<Socket> create_inherited(int fd, int domain, const config::Policy& policy, int backlog);

}  // namespace rs::datagram
