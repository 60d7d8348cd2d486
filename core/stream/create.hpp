// TCP sockets under the auto handshake. These return empty if memory is short.
#pragma once

#include "core/socket/socket.hpp"

namespace rs::stream {

// `fd` has carried no byte yet.
base::Ref<Socket> create(int fd, const config::Policy& policy);
// The same for one whose options were set out of our sight: a listener, or its first connection.
base::Ref<Socket> create_with_options(int fd, const config::Policy& policy, bool listens);
// `fd` is on offer: see custody.hpp.
base::Ref<Socket> create_received(int fd, const config::Policy& policy, bool is_client);

}  // namespace rs::stream
