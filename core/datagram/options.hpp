#pragma once

#include <sys/socket.h>

namespace rs::datagram {

// Whether a setsockopt that the kernel has accepted asks for something that UD would not honour.
// An option that we do not know is taken to.
bool needs_kernel(int level, int name, const void* value, socklen_t length);
// Whether setting it leaves less room for datagrams that have arrived.
bool shrinks_queue(int fd, int level, int name, const void* value, socklen_t length);

}  // namespace rs::datagram
