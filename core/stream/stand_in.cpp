#include "core/stream/stand_in.hpp"

#include <fcntl.h>

#include "core/base/address.hpp"
#include "core/base/sys.hpp"
#include "core/stream/tcp.hpp"

namespace rs::stream {
namespace {

int connect_pair(const base::Address& host, guest::Fd& reader, guest::Fd& writer) {
    const auto open_tcp = [&] {
        return sys::call(SYS_socket, host.family(), SOCK_STREAM | SOCK_CLOEXEC, 0);
    };
    const base::Address any_port = host.with_port(0);
    guest::Fd listener;
    int result = listener.open(open_tcp);
    if (result == 0)
        result = sys::call_int(SYS_bind, listener.get(), any_port.get(), any_port.length());
    if (result == 0) result = sys::call_int(SYS_listen, listener.get(), 1);
    if (result == 0) result = reader.open(open_tcp);
    if (result < 0) return result;
    // The kernel caps these, and a firewall must not be able to hold us here.
    constexpr int large = 8 << 20;
    sys::set_option(reader.get(), SOL_SOCKET, SO_RCVBUF, large);
    sys::set_option(reader.get(), SOL_SOCKET, SO_SNDTIMEO, timeval{1, 0});
    sys::set_option(listener.get(), SOL_SOCKET, SO_RCVTIMEO, timeval{1, 0});
    const base::Address target = base::Address::local_of(listener.get());
    result = sys::call_int(SYS_connect, reader.get(), target.get(), target.length());
    if (result == 0)
        result = writer.open(
            [&] { return sys::call(SYS_accept4, listener.get(), nullptr, nullptr, SOCK_CLOEXEC); });
    if (result < 0) return result;
    // Someone else could have connected first.
    return base::Address::peer_of(writer.get()) == base::Address::local_of(reader.get()) ? 0
                                                                                         : -EACCES;
}

// `peek(cursor, skip)` copies bytes out, and returns how many.
template <typename Peek>
int copy(int target, Peek peek) {
    constexpr std::size_t size = 256 << 10;
    const std::unique_ptr<std::byte[]> buffer(new (std::nothrow) std::byte[size]);
    if (!buffer) return -ENOMEM;
    for (std::size_t done = 0;;) {
        const iovec vector{buffer.get(), size};
        Cursor cursor(&vector, size);
        const ssize_t count = peek(cursor, done);
        if (count <= 0) return count == -ENOMEM ? -ENOMEM : 0;
        if (tcp::send(target, {buffer.get(), static_cast<std::size_t>(count)}) != count)
            return -ENOSPC;
        done += count;
    }
}

}  // namespace

int fill_stand_in(guest::Fd& stand_in, int fd, Lane& lane) {
    guest::Fd writer;
    int result = connect_pair(base::Address::local_of(fd), stand_in, writer);
    if (result == 0) {
        result = copy(writer.get(), [fd](Cursor& data, std::size_t skip) {
            return tcp::peek(fd, data, MSG_PEEK, skip);
        });
    }
    if (result == 0) {
        result = copy(writer.get(), [&lane](Cursor& data, std::size_t skip) {
            return static_cast<ssize_t>(lane.read(data, ReadMode::peek, skip));
        });
    }
    if (result < 0) return result;
    for (const int name : {SO_RCVTIMEO, SO_SNDTIMEO}) {
        timeval timeout{};
        sys::get_option(fd, SOL_SOCKET, name, timeout);
        sys::set_option(stand_in.get(), SOL_SOCKET, name, timeout);
    }
    return sys::call_int(SYS_fcntl, stand_in.get(), F_SETFL, sys::call(SYS_fcntl, fd, F_GETFL));
}

}  // namespace rs::stream
