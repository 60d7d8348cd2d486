#include "core/shm/mirror.hpp"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>

#include <algorithm>
#include <cstring>
#include <memory>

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

// An IPv6 socket has an IPv4 address in its last word.
bool is_address(const inet_diag_msg& found, const std::uint32_t* words,
                const base::Address& address) {
    const in6_addr wanted = address.as_v6();
    return found.idiag_family == AF_INET6
               ? std::equal(words, words + 4, wanted.s6_addr32)
               : address.family() == AF_INET && words[0] == wanted.s6_addr32[3];
}

void read_attributes(const nlmsghdr* part, Mirror& mirror) {
    constexpr unsigned sockopt = 22;  // older headers lack it
    tcp_info info{};
    long left = part->nlmsg_len - NLMSG_LENGTH(sizeof(inet_diag_msg));
    for (auto* item = reinterpret_cast<rtattr*>(static_cast<inet_diag_msg*>(NLMSG_DATA(part)) + 1);
         RTA_OK(item, left); item = RTA_NEXT(item, left)) {
        if (item->rta_type == INET_DIAG_INFO)
            std::memcpy(&info, RTA_DATA(item), std::min(sizeof info, RTA_PAYLOAD(item)));
        if (item->rta_type == sockopt && RTA_PAYLOAD(item) >= sizeof(std::uint16_t))
            std::memcpy(&mirror.options.emplace(), RTA_DATA(item), sizeof(std::uint16_t));
    }
    mirror.domain = static_cast<inet_diag_msg*>(NLMSG_DATA(part))->idiag_family;
    mirror.traffic = info.tcpi_bytes_received + info.tcpi_bytes_acked;
}

// Questions to sock_diag about the TCP sockets that have one address.
class Diag {
public:
    explicit Diag(const base::Address& own) : own_(own) {
        request_.header = {sizeof request_, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0};
        request_.body.sdiag_family = static_cast<std::uint8_t>(own.family());
        request_.body.sdiag_protocol = IPPROTO_TCP;
        request_.body.idiag_states = ~0U;
        inet_diag_sockid& id = request_.body.id;
        id.idiag_sport = htons(own.port());
        put_address(id.idiag_src, own);
        id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
    }
    ~Diag() {
        if (fd_ >= 0) sys::call(SYS_close, fd_);
    }
    Diag(const Diag&) = delete;
    Diag& operator=(const Diag&) = delete;

    void narrow_to(const base::Address& other) {
        inet_diag_sockid& id = request_.body.id;
        id.idiag_dport = htons(other.port());
        put_address(id.idiag_dst, other);
        if (other.family() == AF_INET6)
            id.idiag_if = reinterpret_cast<const sockaddr_in6*>(other.get())->sin6_scope_id;
        request_.body.idiag_ext = 1U << (INET_DIAG_INFO - 1);
    }

    // Both call visit(message, socket) for each that has the address, and return 0 or -errno. The
    // kernel has answered, or begun to, by the time the send returns.
    template <typename Visit>
    int look_up(Visit visit) {
        constexpr std::size_t room = 4096;  // too much for a program thread's stack
        const std::unique_ptr<char[]> reply(new (std::nothrow) char[room]);
        if (fd_ < 0 || !reply) return fd_ < 0 ? fd_ : -ENOMEM;
        long left = sys::call(SYS_sendto, fd_, &request_, sizeof request_, 0);
        while (left >= 0 &&
               (left = sys::call(SYS_recvfrom, fd_, reply.get(), room, MSG_DONTWAIT)) > 0) {
            for (auto* part = reinterpret_cast<nlmsghdr*>(reply.get()); NLMSG_OK(part, left);
                 part = NLMSG_NEXT(part, left)) {
                if (part->nlmsg_type != SOCK_DIAG_BY_FAMILY) return 0;
                const auto& found = *static_cast<inet_diag_msg*>(NLMSG_DATA(part));
                if (is_address(found, found.id.idiag_src, own_)) visit(part, found);
                if ((part->nlmsg_flags & NLM_F_MULTI) == 0) return 0;
            }
            left = 0;
        }
        return left == -EAGAIN ? 0 : static_cast<int>(left);
    }
    // A look-up must name the device that a socket is bound to. A dump need not, but is slow, and
    // lists IPv4 and IPv6 sockets apart.
    template <typename Visit>
    int dump(std::uint32_t states, Visit visit) {
        request_.header.nlmsg_flags |= NLM_F_DUMP;
        request_.body.idiag_states = states;
        for (const int family : {AF_INET, AF_INET6}) {
            request_.body.sdiag_family = family;
            if (const int result = look_up(visit); result < 0) return result;
        }
        return 0;
    }

private:
    const base::Address& own_;
    struct {
        nlmsghdr header;
        inet_diag_req_v2 body;
    } request_{};
    const guest::DescriptorCreation creation_;
    const int fd_ =
        sys::call_int(SYS_socket, AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
};

}  // namespace

int find_mirror(const base::Address& local, const base::Address& peer, Effort effort,
                Mirror& mirror) {
    bool found = false;
    const auto take = [&](const nlmsghdr* part, const inet_diag_msg& socket) {
        // When no connection matches, the answer is the listener on that port.
        if (socket.id.idiag_dport != htons(local.port()) ||
            !is_address(socket, socket.id.idiag_dst, local)) {
            return;
        }
        // A dump walks every socket of the host, and would not find this one open again.
        effort = Effort::quick;
        if (socket.idiag_state != base::tcp_state::established) return;
        mirror = {socket.idiag_inode, socket.idiag_rqueue};
        read_attributes(part, mirror);
        found = true;
    };
    Diag diag(peer);
    diag.narrow_to(local);
    int result = diag.look_up(take);
    if (result == 0 && !found && effort == Effort::thorough)
        result = diag.dump(1U << base::tcp_state::established, take);
    if (found) return 0;
    return result < 0 ? result : -ENOENT;
}

int count_connections_from(const base::Address& local) {
    constexpr std::uint32_t idle =
        1U << base::tcp_state::listening | 1U << base::tcp_state::time_wait;
    int count = 0;
    const int result = Diag(local).dump(
        0xfff & ~idle, [&](const nlmsghdr* /*part*/, const inet_diag_msg& /*socket*/) { ++count; });
    return result < 0 ? result : count;
}

}  // namespace rs::shm
