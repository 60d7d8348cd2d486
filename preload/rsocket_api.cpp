// The calls of <rdma/rsocket.h>. Their descriptors are ordinary sockets with the native handshake,
// so most are the hook of the same name.
//
// They carry no symbol version, which lets them satisfy references to any of librdmacm's.
#include <netinet/in.h>

#include <cstdarg>

#include "core/native/create.hpp"
#include "core/native/ib_address.hpp"
#include "core/native/socket.hpp"
#include "core/process/sockets.hpp"
#include "core/process/table.hpp"
#include "preload/entry.hpp"
#include "preload/hooks.hpp"

using namespace rs;
using namespace rs::preload;

namespace {

bool is_supported(int domain, int type, int protocol) {
    if (domain != AF_INET && domain != AF_INET6 && domain != AF_IB) return false;
    if (type == SOCK_STREAM) return protocol == 0 || protocol == IPPROTO_TCP;
    return type == SOCK_DGRAM && (protocol == 0 || protocol == IPPROTO_UDP);
}

template <typename Call>
auto on_native_stream(int fd, Call call) {
    using Result = decltype(call(std::declval<native::Socket&>()));
    return to_libc([&]() -> Result {
        const base::Ref<Socket> socket = process::find_socket(fd);
        if (!socket) return -EBADF;
        auto* stream = dynamic_cast<native::Socket*>(socket.get());
        return stream != nullptr ? call(*stream) : -EOPNOTSUPP;
    });
}

}  // namespace

RS_EXPORT(int, rsocket, (int domain, int type, int protocol)) {
    if (!is_supported(domain, type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC), protocol)) {
        return fail(ENOTSUP);
    }
    insist_on_taking_part();
    return with_room([&] {
        return to_libc(
            [&] { return process::open_socket(domain, type, protocol, native::api_policy()); });
    });
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parameter and argument lists.
#define RS_SAME_AS(Result, name, parameters, arguments) \
    RS_EXPORT(Result, r##name, parameters) {            \
        return hook_##name arguments;                   \
    }
// NOLINTEND(bugprone-macro-parentheses)

RS_SAME_AS(int, bind, (int fd, const sockaddr* name, socklen_t size), (fd, name, size))
RS_SAME_AS(int, listen, (int fd, int backlog), (fd, backlog))
RS_SAME_AS(int, accept, (int fd, sockaddr* name, socklen_t* size), (fd, name, size))
RS_SAME_AS(int, connect, (int fd, const sockaddr* name, socklen_t size), (fd, name, size))
RS_SAME_AS(int, shutdown, (int fd, int how), (fd, how))
RS_SAME_AS(int, close, (int fd), (fd))
RS_SAME_AS(int, getpeername, (int fd, sockaddr* name, socklen_t* size), (fd, name, size))
RS_SAME_AS(int, getsockname, (int fd, sockaddr* name, socklen_t* size), (fd, name, size))
RS_SAME_AS(int, getsockopt, (int fd, int level, int option, void* value, socklen_t* size),
           (fd, level, option, value, size))
RS_SAME_AS(int, setsockopt, (int fd, int level, int option, const void* value, socklen_t size),
           (fd, level, option, value, size))

RS_SAME_AS(ssize_t, read, (int fd, void* data, size_t count), (fd, data, count))
RS_SAME_AS(ssize_t, readv, (int fd, const iovec* vectors, int count), (fd, vectors, count))
RS_SAME_AS(ssize_t, recv, (int fd, void* data, size_t count, int flags), (fd, data, count, flags))
RS_SAME_AS(ssize_t, recvfrom,
           (int fd, void* data, size_t count, int flags, sockaddr* name, socklen_t* size),
           (fd, data, count, flags, name, size))
RS_SAME_AS(ssize_t, recvmsg, (int fd, msghdr* message, int flags), (fd, message, flags))

RS_SAME_AS(ssize_t, write, (int fd, const void* data, size_t count), (fd, data, count))
RS_SAME_AS(ssize_t, writev, (int fd, const iovec* vectors, int count), (fd, vectors, count))
RS_SAME_AS(ssize_t, send, (int fd, const void* data, size_t count, int flags),
           (fd, data, count, flags))
RS_SAME_AS(ssize_t, sendto,
           (int fd, const void* data, size_t count, int flags, const sockaddr* name,
            socklen_t size),
           (fd, data, count, flags, name, size))
RS_SAME_AS(ssize_t, sendmsg, (int fd, const msghdr* message, int flags), (fd, message, flags))

RS_SAME_AS(int, poll, (pollfd * fds, nfds_t count, int timeout), (fds, count, timeout))
RS_SAME_AS(int, select,
           (int count, fd_set* reads, fd_set* writes, fd_set* except, timeval* timeout),
           (count, reads, writes, except, timeout))
RS_SAME_AS(int, epoll_ctl, (int set, int operation, int fd, epoll_event* event),
           (set, operation, fd, event))
RS_SAME_AS(int, epoll_wait, (int set, epoll_event* events, int capacity, int timeout),
           (set, events, capacity, timeout))

RS_EXPORT(int, repoll_create, (int flags)) {
    insist_on_taking_part();
    // rdma-core takes any value, so programs also pass epoll_create's size.
    return hook_epoll_create1(flags & EPOLL_CLOEXEC);
}

RS_EXPORT(int, rfcntl, (int fd, int command, ...)) {
    std::va_list arguments;
    va_start(arguments, command);
    void* argument = va_arg(arguments, void*);
    va_end(arguments);
    return hook_fcntl(fd, command, argument);
}

RS_EXPORT(off_t, riomap,
          (int fd, void* buffer, size_t length, int protection, int /*flags*/, off_t offset)) {
    return on_native_stream(fd, [&](native::Socket& socket) {
        return socket.iomap(buffer, length, protection, offset);
    });
}

RS_EXPORT(int, riounmap, (int fd, void* buffer, size_t length)) {
    return on_native_stream(fd,
                            [&](native::Socket& socket) { return socket.iounmap(buffer, length); });
}

RS_EXPORT(size_t, riowrite, (int fd, const void* data, size_t count, off_t offset, int flags)) {
    return on_native_stream(
        fd, [&](native::Socket& socket) { return socket.iowrite(data, count, offset, flags); });
}
