// TCP sockets under the auto handshake. Both functions return empty if memory is short.
#pragma once

#include "core/socket/socket.hpp"

namespace rs::stream {

// `fd` has carried no byte yet.
base::Ref<Socket> create(int fd, const config::Policy& policy);
base::Ref<Socket> create_listener(int fd, const config::Policy& policy);

}  // namespace rs::stream
