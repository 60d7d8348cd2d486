// Making, connecting, naming and configuring sockets.
#include "core/process/sockets.hpp"

#include "core/guest/next.hpp"
#include "core/process/descriptors.hpp"
#include "core/process/table.hpp"
#include "preload/entry.hpp"
#include "preload/fresh.hpp"
#include "preload/hooks.hpp"
#include "rspreload.h"

using namespace rs;
using namespace rs::preload;

namespace {

// Calls the socket's method if the descriptor is ours, and libc's function if not.
template <auto method, typename Real, typename... Args>
int route(Real& real, int fd, Args... args) {
    if (BOOST_LIKELY(!process::is_ours(fd))) return real(fd, args...);
    return to_libc([&] {
        const base::Ref<Socket> socket = process::find_socket(fd);
        return socket ? (socket.get()->*method)(fd, args...) : sys::from_libc(real(fd, args...));
    });
}

// The same, but an abandoned socket still answers the library's own options.
template <auto method, typename Real, typename... Args>
int route_option(Real& real, int fd, int level, Args... args) {
    Description* old =
        BOOST_UNLIKELY(level == RSPRELOAD_SOL) ? process::abandoned.get(fd) : nullptr;
    if (old == nullptr || old->kind() != Description::Kind::socket || !old->adopted())
        return route<method>(real, fd, level, args...);
    return to_libc([&] { return (static_cast<Socket*>(old)->*method)(fd, level, args...); });
}

template <typename Call>
int new_socket(Call call) {
    int fd = with_room([&] { return to_libc(call); });
    if (BOOST_UNLIKELY(guest::has_reached_internal(fd)))
        quietly([&] { fd = process::make_way_for_socket(fd); });
    return fd;
}

template <typename Direct>
int route_accept(int fd, sockaddr* address, socklen_t* length, int flags, Direct direct) {
    if (!takes_part()) return direct();
    return new_socket([&] {
        if (const base::Ref<Socket> listener = process::find_socket(fd)) {
            return process::accept_on(*listener, fd, address, length, flags);
        }
        const int accepted = sys::from_libc(fresh(direct()));
        if (accepted >= 0) process::adopt_listener(fd, accepted);
        return accepted;
    });
}

}  // namespace

RS_HOOK(int, socket, (int domain, int type, int protocol)) {
    const bool participates = takes_part();
    return new_socket([&] {
        // For a bystander too, since it logs the reason.
        const config::Policy* policy = process::policy_for(domain, type, protocol);
        if (policy != nullptr && participates)
            return process::open_socket(domain, type, protocol, *policy);
        return sys::from_libc(fresh(real::socket(domain, type, protocol)));
    });
}

RS_HOOK(int, bind, (int fd, const sockaddr* address, socklen_t length)) {
    return route<&Socket::bind>(real::bind, fd, address, length);
}

RS_HOOK(int, listen, (int fd, int backlog)) {
    return route<&Socket::listen>(real::listen, fd, backlog);
}

RS_HOOK(int, connect, (int fd, const sockaddr* address, socklen_t length)) {
    // librdmacm, called by us, wants ibacm. It would never close that socket, and wait on it with
    // no time-out. Refused, it asks the kernel, which has ibacm's cache too.
    if (BOOST_UNLIKELY(guest::this_thread.foreign_depth != 0)) return errno = ECONNREFUSED, -1;
    return route<&Socket::connect>(real::connect, fd, address, length);
}

RS_HOOK(int, accept, (int fd, sockaddr* address, socklen_t* length)) {
    guest::called_accept4 = false;
    return route_accept(fd, address, length, 0, [&] { return real::accept(fd, address, length); });
}

RS_HOOK(int, accept4, (int fd, sockaddr* address, socklen_t* length, int flags)) {
    guest::called_accept4 = true;
    return route_accept(fd, address, length, flags,
                        [&] { return real::accept4(fd, address, length, flags); });
}

RS_HOOK(int, shutdown, (int fd, int how)) {
    return route<&Socket::shutdown>(real::shutdown, fd, how);
}

RS_HOOK(int, getsockname, (int fd, sockaddr* address, socklen_t* length)) {
    return route<&Socket::local_name>(real::getsockname, fd, address, length);
}

RS_HOOK(int, getpeername, (int fd, sockaddr* address, socklen_t* length)) {
    return route<&Socket::peer_name>(real::getpeername, fd, address, length);
}

RS_HOOK(int, getsockopt, (int fd, int level, int name, void* value, socklen_t* length)) {
    return route_option<&Socket::get_option>(real::getsockopt, fd, level, name, value, length);
}

RS_HOOK(int, setsockopt, (int fd, int level, int name, const void* value, socklen_t length)) {
    return route_option<&Socket::set_option>(real::setsockopt, fd, level, name, value, length);
}

void rs::preload::publish_next_calls() {
    guest::next_calls = {real::socket.pointer(),      real::bind.pointer(),
                         real::listen.pointer(),      real::connect.pointer(),
                         real::accept.pointer(),      real::accept4.pointer(),
                         real::getsockname.pointer(), real::getpeername.pointer(),
                         real::getsockopt.pointer(),  real::setsockopt.pointer()};
}
