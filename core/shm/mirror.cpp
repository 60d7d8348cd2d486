#include "core/shm/mirror.hpp"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/small_file.hpp"

namespace rs::shm {
namespace {

void put_address(std::uint32_t (&words)[4], const base::Address& address) {
    const in6_addr bytes = address.as_v6();
    if (address.family() == AF_INET) {
        words[0] = bytes.s6_addr32[3];
    } else {
        std::memcpy(words, &bytes, sizeof bytes);
    }
}

// In a user namespace, every unmapped user shows as the overflow id, which is nobody's as well.
bool is_one_user(uid_t user) {
    if (user != guest::read_number("/proc/sys/kernel/overflowuid").value_or(65534)) return true;
    char map[64];
    return guest::read_file("/proc/self/uid_map", map).ends_with(" 4294967295\n");
}

struct DiagRequest {
    nlmsghdr header;
    inet_diag_req_v2 body;
};

// The kernel has answered, or begun to, by the time the send returns.
int ask(int fd, const DiagRequest& request, bool v4, Mirror& mirror) {
    const inet_diag_sockid& wanted = request.body.id;
    constexpr std::size_t room = 4096;  // too much for a program thread's stack
    const std::unique_ptr<char[]> reply(new (std::nothrow) char[room]);
    if (!reply) return -ENOMEM;
    long left = sys::call(SYS_sendto, fd, &request, sizeof request, 0);
    while (left >= 0 && (left = sys::call(SYS_recvfrom, fd, reply.get(), room, MSG_DONTWAIT)) > 0) {
        for (auto* part = reinterpret_cast<nlmsghdr*>(reply.get()); NLMSG_OK(part, left);
             part = NLMSG_NEXT(part, left)) {
            if (part->nlmsg_type != SOCK_DIAG_BY_FAMILY) return -ENOENT;
            const auto& found = *static_cast<inet_diag_msg*>(NLMSG_DATA(part));
            // An IPv6 socket has an IPv4 address in its last word.
            const int first = v4 && found.idiag_family == AF_INET6 ? 3 : 0;
            const auto same = [&](const std::uint32_t* theirs, const std::uint32_t* ours) {
                return std::equal(ours, ours + (v4 ? 1 : 4), theirs + first);
            };
            // When no connection matches, the answer is the listener on that port.
            if (found.idiag_state == base::tcp_state::established &&
                found.id.idiag_dport == wanted.idiag_dport &&
                same(found.id.idiag_src, wanted.idiag_src) &&
                same(found.id.idiag_dst, wanted.idiag_dst)) {
                mirror = {found.idiag_uid, found.idiag_inode, found.idiag_rqueue};
                return 0;
            }
        }
        left = 0;
    }
    return left == -EAGAIN || left >= 0 ? -ENOENT : static_cast<int>(left);
}

}  // namespace

int find_mirror(const base::Address& local, const base::Address& peer, Effort effort,
                Mirror& mirror) {
    DiagRequest request{};
    request.header = {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0};
    request.body.sdiag_family = static_cast<std::uint8_t>(local.family());
    request.body.sdiag_protocol = IPPROTO_TCP;
    request.body.idiag_states = ~0U;
    inet_diag_sockid& id = request.body.id;
    id.idiag_sport = htons(peer.port());
    id.idiag_dport = htons(local.port());
    put_address(id.idiag_src, peer);
    put_address(id.idiag_dst, local);
    if (local.family() == AF_INET6)
        id.idiag_if = reinterpret_cast<const sockaddr_in6*>(local.get())->sin6_scope_id;
    id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

    const guest::Lock lock(guest::descriptor_creation_mutex());
    const int fd =
        sys::call_int(SYS_socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0) return fd;
    int result = ask(fd, request, local.family() == AF_INET, mirror);
    // A look-up must name the device that a socket is bound to. A dump need not, but is slow, and
    // lists IPv4 and IPv6 sockets apart.
    request.header.nlmsg_flags |= NLM_F_DUMP;
    request.body.idiag_states = 1U << base::tcp_state::established;
    for (const int family : {AF_INET, AF_INET6}) {
        if (result != -ENOENT || effort == Effort::quick) break;
        request.body.sdiag_family = family;
        result = ask(fd, request, local.family() == AF_INET, mirror);
    }
    sys::call(SYS_close, fd);
    return result;
}

bool may_speak_for(uid_t user, const Mirror& mirror) {
    return mirror.inode != 0 && (user == 0 || (user == mirror.owner && is_one_user(user)));
}

}  // namespace rs::shm
