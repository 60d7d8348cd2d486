#include "core/stream/stand_in.hpp"

#include <fcntl.h>

#include <cstring>

#include "core/base/address.hpp"
#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/fd.hpp"

namespace rs::stream {
namespace {

int open_bound(guest::Fd& fd, Addresses::One host) {
    host.address.sin6_port = 0;
    const int result = fd.open([&] {
        return sys::call(SYS_socket, host.address.sin6_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    });
    // A firewall must not be able to hold us here.
    for (const int name : {SO_RCVTIMEO, SO_SNDTIMEO})
        sys::set_option(fd.get(), SOL_SOCKET, name, timeval{0, 250'000});
    return result < 0 ? result : sys::call_int(SYS_bind, fd.get(), &host.address, host.length);
}

bool connect_pair(const Addresses& addresses, guest::Fd& reader, guest::Fd& writer) {
    guest::Fd listener;
    if (open_bound(listener, addresses.peer) < 0 || open_bound(reader, addresses.local) < 0 ||
        sys::call(SYS_listen, listener.get(), 1) < 0) {
        return false;
    }
    const Addresses::One target = Addresses(listener.get()).local;
    const auto accept = [&] {
        return sys::call(SYS_accept4, listener.get(), nullptr, nullptr, SOCK_CLOEXEC);
    };
    // Someone else could have connected first.
    return sys::call(SYS_connect, reader.get(), &target.address, target.length) == 0 &&
           writer.open(accept) == 0 &&
           base::Address::peer_of(writer.get()) == base::Address::local_of(reader.get());
}

// A reset would discard what the writer still holds, so before one all must have reached the
// reader.
bool fill(int reader, int writer, std::span<const std::byte> bytes, bool resets) {
    tcp::grow_receive_buffer(reader);
    const tcp::ExtraRoom extra(writer);
    const std::size_t total = bytes.size();
    for (const base::Time deadline = base::now() + tuning::dying_time; base::now() < deadline;) {
        bytes = bytes.subspan(std::max<ssize_t>(tcp::send(writer, bytes), 0));
        if (resets ? tcp::unread(reader) == total : bytes.empty()) break;
        base::nap(std::chrono::microseconds(100));
    }
    if (resets) sys::set_option(writer, SOL_SOCKET, SO_LINGER, ::linger{1, 0});
    return resets || bytes.empty();
}

void copy_settings(int from, int to) {
    for (const int name : {SO_RCVTIMEO, SO_SNDTIMEO}) {
        timeval timeout{};
        sys::get_option(from, SOL_SOCKET, name, timeout);
        sys::set_option(to, SOL_SOCKET, name, timeout);
    }
    constexpr std::pair<int, int> numbers[] = {
        {SOL_SOCKET, SO_KEEPALIVE},      {SOL_SOCKET, SO_REUSEADDR},
        {IPPROTO_TCP, TCP_NODELAY},      {IPPROTO_TCP, TCP_KEEPIDLE},
        {IPPROTO_TCP, TCP_KEEPINTVL},    {IPPROTO_TCP, TCP_KEEPCNT},
        {IPPROTO_TCP, TCP_USER_TIMEOUT}, {IPPROTO_TCP, TCP_INQ},
        {IPPROTO_TCP, TCP_CORK},         {IPPROTO_IP, IP_TOS},
        {SOL_SOCKET, SO_PRIORITY},       {SOL_SOCKET, SO_OOBINLINE}};
    for (const auto& [level, name] : numbers) {
        int value = 0;
        if (sys::get_option(from, level, name, value) == 0) sys::set_option(to, level, name, value);
    }
    sys::call(SYS_fcntl, to, F_SETFL, sys::call(SYS_fcntl, from, F_GETFL));
}

}  // namespace

Addresses::Addresses(int fd) {
    sys::call(SYS_getsockname, fd, &local.address, &local.length);
    sys::call(SYS_getpeername, fd, &peer.address, &peer.length);
}

int Addresses::One::copy_out(sockaddr* out, socklen_t* room) const {
    std::memcpy(out, &address, std::min(*room, length));
    *room = length;
    return 0;
}

bool substitute_stand_in(Session& session, Carrier& carrier, const Addresses& addresses) {
    const std::size_t size = session.receiver().unread(tcp::unread(carrier.fd()));
    const std::unique_ptr<std::byte[]> bytes(new (std::nothrow) std::byte[size]);
    const iovec vector{bytes.get(), size};
    const auto peek = [&] {
        Cursor cursor(&vector, size);
        return size == 0 || session.receive(cursor, MSG_PEEK, 0) == static_cast<ssize_t>(size);
    };
    const bool has_error = (carrier.events() & POLLERR) != 0;
    guest::Fd reader;
    guest::Fd writer;
    if (!bytes || !connect_pair(addresses, reader, writer) || !peek() ||
        !fill(reader.get(), writer.get(), {bytes.get(), size}, !carrier.hung_up())) {
        return false;
    }
    writer.reset();
    if (int error = 0; !has_error) sys::get_option(reader.get(), SOL_SOCKET, SO_ERROR, error);
    if (carrier.hung_up() && !carrier.takes_last_write())
        sys::call(SYS_shutdown, reader.get(), SHUT_WR);
    copy_settings(carrier.fd(), reader.get());
    sys::set_option(reader.get(), SOL_SOCKET, SO_LINGER, session.resume().program_linger());
    // The socket's other holders must neither read these bytes too, nor take the stream for whole.
    session.resume().tell_holders(SharedLane::took_unread);
    carrier.reset();
    carrier.socket().replace_kernel_socket(reader.get());
    return true;
}

}  // namespace rs::stream
