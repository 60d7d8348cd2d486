// What the hooks would do for a program.
#pragma once

#include "core/base/sys.hpp"
#include "core/socket/socket.hpp"
#include "rspreload.h"

namespace rs::test_double {

inline ssize_t by_kernel(int fd, Direction direction, msghdr& message, int flags) {
    return sys::call(direction == Direction::send ? SYS_sendmsg : SYS_recvmsg, fd, &message, flags);
}

inline ssize_t as_hook(Socket& socket, Direction direction, msghdr& message, int flags) {
    if (!socket.enter_kernel(direction)) {
        return direction == Direction::send ? socket.send(message, flags)
                                            : socket.receive(message, flags);
    }
    const ssize_t size = by_kernel(socket.fd(), direction, message, flags);
    socket.leave_kernel(direction);
    if (size > 0 || (size == 0 && !socket.is_stream())) {
        socket.count_traffic(direction, size, static_cast<sockaddr*>(message.msg_name),
                             message.msg_namelen);
    }
    return size;
}

inline rspreload_info info_of(Socket& socket) {
    rspreload_info info{};
    socklen_t length = sizeof info;
    socket.get_option(socket.fd(), RSPRELOAD_SOL, RSPRELOAD_INFO, &info, &length);
    return info;
}

}  // namespace rs::test_double
