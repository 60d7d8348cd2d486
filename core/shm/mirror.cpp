#include "core/shm/mirror.hpp"

#include <linux/rtnetlink.h>

#include <algorithm>
#include <cstring>

#include "core/base/tcp.hpp"
#include "core/socket/diag.hpp"

namespace rs::shm {
namespace {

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

}  // namespace

int find_mirror(const base::Address& local, const base::Address& peer, Effort effort,
                Mirror& mirror) {
    bool found = false;
    const auto take = [&](const nlmsghdr* part, const inet_diag_msg& socket) {
        // When no connection matches, the answer is the listener on that port.
        if (Diag::own_address(socket) != peer || Diag::peer_address(socket) != local) return;
        // A dump walks every socket of the host, and would not find this one open again.
        effort = Effort::quick;
        if (socket.idiag_state != base::tcp_state::established) return;
        mirror = {socket.idiag_inode, socket.idiag_rqueue};
        read_attributes(part, mirror);
        found = true;
    };
    Diag diag(peer);
    diag.narrow_to(local);
    int result = diag.look_up(std::cref(take));
    if (result == 0 && !found && effort == Effort::thorough)
        result = diag.dump(1U << base::tcp_state::established, std::cref(take));
    if (found) return 0;
    return result < 0 ? result : -ENOENT;
}

int count_connections_from(const base::Address& local) {
    constexpr std::uint32_t idle =
        1U << base::tcp_state::listening | 1U << base::tcp_state::time_wait;
    int count = 0;
    const int result =
        Diag(local).dump(0xfff & ~idle, [&](const nlmsghdr* /*part*/, const inet_diag_msg& socket) {
            if (Diag::own_address(socket) == local) ++count;
        });
    return result < 0 ? result : count;
}

}  // namespace rs::shm
