// Sockets that no descriptor names any more, but whose lanes an exit must still hand over: another
// thread is in the middle of closing them, or a blocked call keeps them open.
#pragma once

#include <vector>

#include "core/base/ref.hpp"

namespace rs {

class Socket;

namespace closing {

// They nest, and the caller keeps the socket alive between them.
void begin(Socket& socket);
void end(Socket& socket);

std::vector<base::Ref<Socket>> sockets();

}  // namespace closing
}  // namespace rs
