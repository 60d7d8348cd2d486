// The read and recv family.
#include "core/process/passing.hpp"
#include "preload/hooks.hpp"
#include "preload/route.hpp"

using namespace rs;
using namespace rs::preload;

namespace {

constexpr Direction in = Direction::receive;

}  // namespace

RS_HOOK(ssize_t, read, (int fd, void* buffer, size_t length)) {
    const auto direct = [=] { return real::read(fd, buffer, length); };
    if (length == 0 || length >= impossible_length) return direct();
    return route_buffer<in>(fd, buffer, length, 0, direct);
}

RS_HOOK(ssize_t, readv, (int fd, const iovec* vectors, int count)) {
    return route_vectors<in>(fd, vectors, count, 0,
                             [=] { return real::readv(fd, vectors, count); });
}

RS_HOOK(ssize_t, preadv2, (int fd, const iovec* vectors, int count, off_t offset, int flags)) {
    return route_positioned<in>(real::preadv2, fd, vectors, count, offset, flags);
}

RS_HOOK(ssize_t, preadv64v2, (int fd, const iovec* vectors, int count, off_t offset, int flags)) {
    return route_positioned<in>(real::preadv64v2, fd, vectors, count, offset, flags);
}

RS_HOOK(ssize_t, recv, (int fd, void* buffer, size_t length, int flags)) {
    return route_buffer<in>(fd, buffer, length, flags,
                            [=] { return real::recv(fd, buffer, length, flags); });
}

RS_HOOK(ssize_t, recvfrom,
        (int fd, void* buffer, size_t length, int flags, sockaddr* source,
         socklen_t* source_length)) {
    if (BOOST_LIKELY(!process::is_ours(fd))) {
        return real::recvfrom(fd, buffer, length, flags, source, source_length);
    }
    const bool named = source != nullptr;
    if (named && source_length == nullptr) return fail(EFAULT);
    iovec vector{buffer, std::min<size_t>(length, INT_MAX)};
    msghdr message{source, named ? *source_length : 0, &vector, 1, nullptr, 0, 0};
    const ssize_t result = route_message<in>(fd, message, flags, [&] {
        return real::recvfrom(fd, buffer, length, flags, source,
                              named ? &message.msg_namelen : nullptr);
    });
    if (named && result >= 0) *source_length = message.msg_namelen;
    return result;
}

RS_HOOK(ssize_t, recvmsg, (int fd, msghdr* message, int flags)) {
    const auto direct = [=] { return real::recvmsg(fd, message, flags); };
    if (process::is_ours(fd) && process::is_readable(message, in))
        return route_message<in>(fd, *message, flags, direct);
    quietly([=] { process::make_room_for_rights(fd, message); });
    const ssize_t result = direct();
    if (result >= 0 && BOOST_UNLIKELY(message->msg_controllen != 0) && takes_part())
        quietly([=] { process::take_rights(fd, *message, flags); });
    return result;
}

RS_HOOK(int, recvmmsg, (int fd, mmsghdr* messages, unsigned count, int flags, timespec* timeout)) {
    return restarting([&] {
        const base::Ref<Socket> socket = process::find_socket(fd);
        const unsigned readable = socket ? process::count_readable(messages, count, in) : 0;
        if (readable == 0) {
            return sys::from_libc(real::recvmmsg(fd, messages, count, flags, timeout));
        }
        return process::receive_many(*socket, fd, messages, readable, flags, timeout);
    });
}

// When the buffer is too small, libc's own version reports the overflow and aborts.

RS_HOOK(ssize_t, __read_chk, (int fd, void* buffer, size_t length, size_t size)) {
    return length > size ? real::__read_chk(fd, buffer, length, size)
                         : hook_read(fd, buffer, length);
}

RS_HOOK(ssize_t, __recv_chk, (int fd, void* buffer, size_t length, size_t size, int flags)) {
    if (length > size) return real::__recv_chk(fd, buffer, length, size, flags);
    return hook_recv(fd, buffer, length, flags);
}

RS_HOOK(ssize_t, __recvfrom_chk,
        (int fd, void* buffer, size_t length, size_t size, int flags, sockaddr* source,
         socklen_t* source_length)) {
    if (length > size)
        return real::__recvfrom_chk(fd, buffer, length, size, flags, source, source_length);
    return hook_recvfrom(fd, buffer, length, flags, source, source_length);
}
