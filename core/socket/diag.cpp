#include "core/socket/diag.hpp"

#include <linux/sock_diag.h>

#include <cstring>
#include <memory>

#include "core/base/sys.hpp"

namespace rs {
namespace {

using Words = std::uint32_t[4];

void put_address(Words& words, const base::Address& address) {
    const in6_addr bytes = address.as_v6();
    if (address.family() == AF_INET) {
        words[0] = bytes.s6_addr32[3];
    } else {
        std::memcpy(words, &bytes, sizeof bytes);
    }
}

base::Address address_in(int family, const Words& words, std::uint16_t port) {
    const sockaddr_in v4{AF_INET, port, {words[0]}, {}};
    if (family == AF_INET) return {reinterpret_cast<const sockaddr*>(&v4), sizeof v4};
    sockaddr_in6 v6{AF_INET6, port, 0, {}, 0};
    std::memcpy(&v6.sin6_addr, words, sizeof words);
    return {reinterpret_cast<const sockaddr*>(&v6), sizeof v6};
}

}  // namespace

Diag::Diag(const base::Address& own)
    : fd_(sys::call_int(SYS_socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)) {
    request_.header = {sizeof request_, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0};
    request_.body.sdiag_family = static_cast<std::uint8_t>(own.family());
    request_.body.sdiag_protocol = IPPROTO_TCP;
    request_.body.idiag_states = ~0U;
    inet_diag_sockid& id = request_.body.id;
    id.idiag_sport = htons(own.port());
    put_address(id.idiag_src, own);
    id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
}

Diag::~Diag() {
    if (fd_ >= 0) sys::call(SYS_close, fd_);
}

void Diag::narrow_to(const base::Address& other) {
    inet_diag_sockid& id = request_.body.id;
    id.idiag_dport = htons(other.port());
    put_address(id.idiag_dst, other);
    if (other.family() == AF_INET6)
        id.idiag_if = reinterpret_cast<const sockaddr_in6*>(other.get())->sin6_scope_id;
    request_.body.idiag_ext = 1U << (INET_DIAG_INFO - 1);
}

// The kernel has answered, or begun to, by the time the send returns.
int Diag::look_up(const Visit& visit) {
    constexpr std::size_t room = 4096;  // too much for a program thread's stack
    const std::unique_ptr<char[]> reply(new (std::nothrow) char[room]);
    if (fd_ < 0 || !reply) return fd_ < 0 ? fd_ : -ENOMEM;
    long left = sys::call(SYS_sendto, fd_, &request_, sizeof request_, 0);
    while (left >= 0 &&
           (left = sys::call(SYS_recvfrom, fd_, reply.get(), room, MSG_DONTWAIT)) > 0) {
        for (auto* part = reinterpret_cast<nlmsghdr*>(reply.get()); NLMSG_OK(part, left);
             part = NLMSG_NEXT(part, left)) {
            if (part->nlmsg_type != SOCK_DIAG_BY_FAMILY) return 0;
            visit(part, *static_cast<inet_diag_msg*>(NLMSG_DATA(part)));
            if ((part->nlmsg_flags & NLM_F_MULTI) == 0) return 0;
        }
        left = 0;
    }
    return left == -EAGAIN ? 0 : static_cast<int>(left);
}

// It lists IPv4 and IPv6 sockets apart.
int Diag::dump(std::uint32_t states, const Visit& visit) {
    request_.header.nlmsg_flags |= NLM_F_DUMP;
    request_.body.idiag_states = states;
    for (const int family : {AF_INET, AF_INET6}) {
        request_.body.sdiag_family = family;
        if (const int result = look_up(visit); result < 0) return result;
    }
    return 0;
}

base::Address Diag::own_address(const inet_diag_msg& socket) {
    return address_in(socket.idiag_family, socket.id.idiag_src, socket.id.idiag_sport);
}

base::Address Diag::peer_address(const inet_diag_msg& socket) {
    return address_in(socket.idiag_family, socket.id.idiag_dst, socket.id.idiag_dport);
}

}  // namespace rs
