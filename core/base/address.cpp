#include "core/base/address.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "core/base/sys.hpp"

#include "core/base/deep_stack.hpp"

namespace rs::base {
namespace {

Address ask_kernel(long call, int fd) {
    sockaddr_in6 address{};
    socklen_t length = sizeof address;
    if (sys::call(call, fd, &address, &length) < 0) return {};
    return {reinterpret_cast<const sockaddr*>(&address), length};
}

}  // namespace

[[gnu::hot]] Address::Address(const sockaddr* address, socklen_t length) {
    if (address == nullptr || length < sizeof(sockaddr_in)) return;
    if (address->sa_family == AF_INET) {
        std::memcpy(&storage_, address, offsetof(sockaddr_in, sin_zero));
    } else if (address->sa_family == AF_INET6 && length >= offsetof(sockaddr_in6, sin6_scope_id)) {
        sockaddr_in6 v6{};
        std::memcpy(&v6, address, std::min<std::size_t>(length, sizeof v6));
        if (IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) {
            storage_.v4 = {AF_INET, v6.sin6_port, {v6.sin6_addr.s6_addr32[3]}, {}};
        } else {
            storage_.v6 = v6;
        }
    }
}

[[gnu::hot]] Address Address::local_of(int fd) {
    return ask_kernel(SYS_getsockname, fd);
}

Address Address::peer_of(int fd) {
    return ask_kernel(SYS_getpeername, fd);
}

socklen_t Address::length() const {
    return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

Address Address::with_port(std::uint16_t port) const {
    Address copy = *this;
    copy.storage_.v6.sin6_port = htons(port);
    return copy;
}

[[gnu::hot]] in6_addr Address::as_v6() const {
    if (family() != AF_INET) return storage_.v6.sin6_addr;
    in6_addr mapped{};
    mapped.s6_addr32[2] = htonl(0xffff);
    mapped.s6_addr32[3] = storage_.v4.sin_addr.s_addr;
    return mapped;
}

bool Address::is_loopback() const {
    if (family() == AF_INET) return ntohl(storage_.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&storage_.v6.sin6_addr);
}

bool Address::is_multicast() const {
    return family() == AF_INET ? IN_MULTICAST(ntohl(storage_.v4.sin_addr.s_addr))
                               : IN6_IS_ADDR_MULTICAST(&storage_.v6.sin6_addr);
}

bool Address::is_any() const {
    if (family() == AF_INET) return storage_.v4.sin_addr.s_addr == INADDR_ANY;
    return IN6_IS_ADDR_UNSPECIFIED(&storage_.v6.sin6_addr);
}

bool Address::same_host(const Address& other) const {
    const in6_addr ours = as_v6();
    const in6_addr theirs = other.as_v6();
    return family() == other.family() && std::memcmp(&ours, &theirs, sizeof ours) == 0;
}

void Address::copy_out(int socket_family, sockaddr* out, socklen_t* length) const {
    if (out == nullptr || length == nullptr) return;
    Address shown = *this;
    if (socket_family == AF_INET6 && family() == AF_INET) {
        shown.storage_.v6 = {AF_INET6, storage_.v4.sin_port, 0, as_v6(), 0};
    }
    std::memcpy(out, &shown.storage_, std::min(*length, shown.length()));
    *length = shown.length();
}

std::array<char, 56> Address::text() const {
    std::array<char, 56> result{'*'};
    on_deep_stack([&] {
        char host[INET6_ADDRSTRLEN];
        if (family() == AF_INET) {
            inet_ntop(AF_INET, &storage_.v4.sin_addr, host, sizeof host);
            std::snprintf(result.data(), result.size(), "%s:%u", host, port());
        } else if (family() == AF_INET6) {
            inet_ntop(AF_INET6, &storage_.v6.sin6_addr, host, sizeof host);
            std::snprintf(result.data(), result.size(), "[%s]:%u", host, port());
        }
    });
    return result;
}

}  // namespace rs::base
