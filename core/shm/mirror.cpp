#include "core/shm/mirror.hpp"

#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include <cstdlib>
#include <cstring>
#include <span>
#include <string_view>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/guest/fd.hpp"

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

// Empty if it cannot be read.
std::string_view read_file(const char* path, std::span<char> buffer) {
    const guest::Lock lock(guest::descriptor_creation_mutex());
    const long fd = sys::call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return {};
    const long length = sys::call(SYS_read, fd, buffer.data(), buffer.size() - 1);
    sys::call(SYS_close, fd);
    return {buffer.data(), static_cast<std::size_t>(std::max(length, 0L))};
}

// In a user namespace, every unmapped user shows as the overflow id, which is nobody's as well.
bool is_one_user(uid_t user) {
    char overflow[16]{};
    const bool known = !read_file("/proc/sys/kernel/overflowuid", overflow).empty();
    if (user != (known ? std::strtoul(overflow, nullptr, 10) : 65534)) return true;
    char map[64]{};
    return read_file("/proc/self/uid_map", map).ends_with(" 4294967295\n");
}

}  // namespace

int find_mirror(const base::Address& local, const base::Address& peer, Mirror& mirror) {
    struct {
        nlmsghdr header;
        inet_diag_req_v2 body;
    } request{};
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

    struct {
        nlmsghdr header;
        inet_diag_msg body;
    } reply{};
    {
        const guest::Lock lock(guest::descriptor_creation_mutex());
        const long fd =
            sys::call(SYS_socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
        if (fd < 0) return static_cast<int>(fd);
        // The kernel has answered by the time the send returns.
        long result = sys::call(SYS_sendto, fd, &request, sizeof request, 0);
        if (result >= 0) result = sys::call(SYS_recvfrom, fd, &reply, sizeof reply, MSG_DONTWAIT);
        sys::call(SYS_close, fd);
        if (result < 0) return static_cast<int>(result);
    }
    // When no connection matches, the answer is the listener on that port.
    if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY ||
        reply.body.idiag_state != base::tcp_state::established ||
        reply.body.id.idiag_dport != id.idiag_dport) {
        return -ENOENT;
    }
    mirror = {reply.body.idiag_uid, reply.body.idiag_inode};
    return 0;
}

bool may_speak_for(uid_t user, const Mirror& mirror) {
    return mirror.inode != 0 && (user == 0 || (user == mirror.owner && is_one_user(user)));
}

}  // namespace rs::shm
