// Sends and receives on our sockets. Each function returns a count or -errno.
//
// `direct` makes the program's own call through libc, and returns libc's result.
#pragma once

#include <pthread.h>
#include <sys/socket.h>

#include <climits>

#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/socket/kernel_visit.hpp"

namespace rs::process {

inline constexpr int rare_flags = ~ordinary_flags;

// For bytes that pass through us. With the heap's header it is under 64 KiB.
inline constexpr std::size_t scratch_size = 60 << 10;

inline int review(Socket& socket, Direction direction, const msghdr& message, int flags) {
    const bool ancillary = direction == Direction::send && message.msg_controllen != 0;
    if (BOOST_LIKELY(!socket.reviews_every_call() && (flags & rare_flags) == 0 && !ancillary))
        return 0;
    return socket.review_call(direction, flags, ancillary);
}

// `room` is what msg_namelen was before the call.
BOOST_FORCEINLINE void count(Socket& socket, Direction direction, const msghdr& message,
                             socklen_t room, std::size_t bytes) {
    const bool named =
        message.msg_name != nullptr && message.msg_namelen != 0 && message.msg_namelen <= room;
    socket.add_kernel_bytes(bytes);
    socket.count_traffic(direction, bytes,
                         named ? static_cast<const sockaddr*>(message.msg_name) : nullptr,
                         named ? message.msg_namelen : 0);
}

// How many bytes the call may move before it returns, if that is known beforehand.
template <Direction direction>
BOOST_FORCEINLINE std::size_t sure_length(const msghdr& message, int flags) {
    if (direction == Direction::receive && (flags & (MSG_WAITALL | MSG_PEEK)) != MSG_WAITALL)
        return 0;
    if (message.msg_iov == nullptr || message.msg_iovlen > IOV_MAX) return 0;
    std::size_t total = 0;
    for (const iovec& vector : std::span(message.msg_iov, message.msg_iovlen))
        total += vector.iov_len;
    return total;
}

template <Direction direction, typename Message, typename Direct>
ssize_t transfer(Socket& socket, Message& message, int flags, const Direct& direct) {
    if (const int refusal = review(socket, direction, message, flags); refusal < 0) return refusal;
    while (!socket.managed()) {
        const std::size_t length = sure_length<direction>(message, flags);
        if (BOOST_UNLIKELY(length > 2 * tuning::tcp_piece) && socket.takes_long_call(length)) break;
        ScopedVisit visit(socket, direction);
        if (!visit) break;
        const socklen_t room = message.msg_namelen;
        const ssize_t result = sys::from_libc<ssize_t>(direct());
        visit.end();
        if (result >= 0 && (flags & (MSG_PEEK | MSG_ERRQUEUE)) == 0) {
            count(socket, direction, message, room, result);
        }
        return result;
    }
    pthread_testcancel();
    if constexpr (direction == Direction::send) {
        return socket.send(message, flags);
    } else {
        return socket.receive(message, flags);
    }
}

int send_many(Socket& socket, int fd, mmsghdr* messages, unsigned count, int flags);
int receive_many(Socket& socket, int fd, mmsghdr* messages, unsigned count, int flags,
                 timespec* timeout);
ssize_t send_file(Socket& socket, int fd, int file, off_t* offset, std::size_t length);

}  // namespace rs::process
