// What the send and receive entry points share.
#pragma once

#include <sys/uio.h>

#include <climits>

#include "core/process/arguments.hpp"
#include "core/process/table.hpp"
#include "core/process/transfer.hpp"
#include "preload/entry.hpp"

namespace rs::preload {

// to_libc() for a call that looks its socket up, and may give Socket::restart.
template <typename Call>
BOOST_FORCEINLINE auto restarting(Call call) {
    return to_libc([&] {
        for (;;) {
            const auto result = call();
            if (BOOST_LIKELY(result != Socket::restart)) return result;
        }
    });
}

// For a descriptor that is ours. Out of line, so that the others pay for no stack frame.
template <Direction direction, typename Message, typename Direct>
BOOST_NOINLINE ssize_t route_message(int fd, Message& message, int flags, const Direct& direct) {
    return restarting([&] {
        const base::Ref<Socket> socket = process::find_socket(fd);
        if (!socket) return sys::from_libc<ssize_t>(direct());
        return process::transfer<direction>(*socket, message, flags, direct);
    });
}

template <Direction direction, typename Direct>
ssize_t route_buffer(int fd, const void* buffer, std::size_t length, int flags, Direct direct) {
    if (BOOST_LIKELY(!process::is_ours(fd))) return direct();
    iovec vector{const_cast<void*>(buffer), std::min<std::size_t>(length, INT_MAX)};
    msghdr message{nullptr, 0, &vector, 1, nullptr, 0, 0};
    return route_message<direction>(fd, message, flags, direct);
}

template <Direction direction, typename Direct>
ssize_t route_vectors(int fd, const iovec* vectors, int count, int flags, Direct direct) {
    // The kernel answers an empty or invalid list without touching the socket.
    if (BOOST_LIKELY(!process::is_ours(fd)) || count <= 0 || count > IOV_MAX ||
        !process::is_readable(vectors, count) ||
        std::all_of(vectors, vectors + count,
                    [](const iovec& vector) { return vector.iov_len == 0; })) {
        return direct();
    }
    msghdr message{
        nullptr, 0, const_cast<iovec*>(vectors), static_cast<std::size_t>(count), nullptr, 0, 0};
    return route_message<direction>(fd, message, flags, direct);
}

// preadv2 and pwritev2, which work on a socket at offset -1.
template <Direction direction, typename Real>
ssize_t route_positioned(Real& real, int fd, const iovec* vectors, int count, off_t offset,
                         int flags) {
    const auto direct = [&] { return real(fd, vectors, count, offset, flags); };
    if (offset != -1) return direct();
    // What the others mean for a socket depends on the kernel's version.
    if (BOOST_UNLIKELY((flags & ~RWF_NOWAIT) != 0)) {
        bool returned = false;
        quietly([&] { returned = process::let_go(fd, status::Reason::socket_option); });
        if (returned) return direct();
    }
    return route_vectors<direction>(fd, vectors, count,
                                    (flags & RWF_NOWAIT) != 0 ? MSG_DONTWAIT : 0, direct);
}

}  // namespace rs::preload
