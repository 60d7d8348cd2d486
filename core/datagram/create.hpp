#pragma once

#include <optional>

#include "config/settings.hpp"
#include "core/base/ref.hpp"
#include "core/socket/socket.hpp"

namespace rs::datagram {

// `fd` is a fresh kernel UDP socket. policy.handshake selects auto or native. Empty if memory is
// short.
base::Ref<Socket> create(int fd, int domain, const config::Policy& policy);

// Whether an earlier program may have left a backlog's file with a socket under this rule.
bool may_be_inherited(const config::Policy& policy);
// If `fd` is such a file: that socket's inode.
std::optional<ino_t> socket_of_backlog(int fd);
// Empty if that program's handshake was another.
base::Ref<Socket> create_inherited(int fd, int domain, const config::Policy& policy, int backlog);

}  // namespace rs::datagram
