// The write and send family, sendfile and splice.
#include "core/process/passing.hpp"
#include "core/process/splice.hpp"
#include "preload/hooks.hpp"
#include "preload/route.hpp"

using namespace rs;
using namespace rs::preload;

namespace {

constexpr Direction out = Direction::send;

// A message on any socket may carry a descriptor.
bool may_concern_us(int fd) {
    return is_participant() || process::is_ours(fd);
}

// Returns 0, or -1 with errno set if a descriptor in the message cannot work elsewhere.
int release_rights(const msghdr& message) {
    if (!is_participant() || BOOST_LIKELY(message.msg_controllen == 0)) return 0;
    return to_libc([&] { return process::let_go_of_rights(message) ? 0 : -EOPNOTSUPP; });
}

template <typename Real>
ssize_t route_sendfile(Real& real, int fd, int file, off_t* offset, size_t length) {
    if (length > SSIZE_MAX) return real(fd, file, offset, length);  // which refuses it
    return restarting([&]() -> ssize_t {
        if (!process::let_go(file, status::Reason::splice)) return -EOPNOTSUPP;
        const base::Ref<Socket> socket = process::find_socket(fd);
        if (!socket) return sys::from_libc(real(fd, file, offset, length));
        return process::send_file(*socket, fd, file, offset, length);
    });
}

}  // namespace

RS_HOOK(ssize_t, write, (int fd, const void* buffer, size_t length)) {
    const auto direct = [=] { return real::write(fd, buffer, length); };
    return length >= impossible_length ? direct()
                                       : route_buffer<out>(fd, buffer, length, 0, direct);
}

RS_HOOK(ssize_t, writev, (int fd, const iovec* vectors, int count)) {
    return route_vectors<out>(fd, vectors, count, 0,
                              [=] { return real::writev(fd, vectors, count); });
}

RS_HOOK(ssize_t, pwritev2, (int fd, const iovec* vectors, int count, off_t offset, int flags)) {
    return route_positioned<out>(real::pwritev2, fd, vectors, count, offset, flags);
}

RS_HOOK(ssize_t, pwritev64v2, (int fd, const iovec* vectors, int count, off_t offset, int flags)) {
    return route_positioned<out>(real::pwritev64v2, fd, vectors, count, offset, flags);
}

RS_HOOK(ssize_t, send, (int fd, const void* buffer, size_t length, int flags)) {
    return route_buffer<out>(fd, buffer, length, flags,
                             [=] { return real::send(fd, buffer, length, flags); });
}

RS_HOOK(ssize_t, sendto,
        (int fd, const void* buffer, size_t length, int flags, const sockaddr* target,
         socklen_t target_length)) {
    const auto direct = [=] {
        return real::sendto(fd, buffer, length, flags, target, target_length);
    };
    if (BOOST_LIKELY(!process::is_ours(fd)) ||
        (target != nullptr && target_length > sizeof(sockaddr_storage))) {
        return direct();
    }
    iovec vector{const_cast<void*>(buffer), std::min<size_t>(length, INT_MAX)};
    const msghdr message{const_cast<sockaddr*>(target),
                         target != nullptr ? target_length : 0,
                         &vector,
                         1,
                         nullptr,
                         0,
                         0};
    return route_message<out>(fd, message, flags, direct);
}

RS_HOOK(ssize_t, sendmsg, (int fd, const msghdr* message, int flags)) {
    const auto direct = [=] { return real::sendmsg(fd, message, flags); };
    if (!may_concern_us(fd) || !process::is_readable(message, out)) return direct();
    if (process::is_ours(fd)) return route_message<out>(fd, *message, flags, direct);
    return release_rights(*message) < 0 ? -1 : direct();
}

RS_HOOK(int, sendmmsg, (int fd, mmsghdr* messages, unsigned count, int flags)) {
    if (count == 0 || !may_concern_us(fd)) return real::sendmmsg(fd, messages, count, flags);
    count = process::count_readable(messages, std::min<unsigned>(count, IOV_MAX), out);
    if (count == 0) return real::sendmmsg(fd, messages, 1, flags);
    return restarting([&] {
        if (const base::Ref<Socket> socket = process::find_socket(fd)) {
            return process::send_many(*socket, fd, messages, count, flags);
        }
        for (const mmsghdr& message : std::span(messages, count)) {
            if (release_rights(message.msg_hdr) < 0) return -errno;
        }
        return sys::from_libc(real::sendmmsg(fd, messages, count, flags));
    });
}

RS_HOOK(ssize_t, sendfile, (int fd, int file, off_t* offset, size_t length)) {
    return route_sendfile(real::sendfile, fd, file, offset, length);
}

RS_HOOK(ssize_t, sendfile64, (int fd, int file, off_t* offset, size_t length)) {
    return route_sendfile(real::sendfile64, fd, file, offset, length);
}

RS_HOOK(ssize_t, splice,
        (int from, loff_t* from_offset, int to, loff_t* to_offset, size_t length, unsigned flags)) {
    const auto direct = [=] {
        return sys::from_libc(real::splice(from, from_offset, to, to_offset, length, flags));
    };
    const bool has_offset = from_offset != nullptr || to_offset != nullptr;
    return to_libc([&] { return process::splice({from, to, length, flags, has_offset}, direct); });
}
