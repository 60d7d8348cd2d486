#include "tools/common/tcp_bytes.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

// After netinet/in.h, whose definitions they would otherwise repeat.
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>

#include <algorithm>
#include <cstring>

#include "tools/common/system.hpp"

namespace rs::tools {
namespace {

enum TcpState { time_wait = 6, close_wait = 8, last_ack = 9, closing = 11 };

void add_socket(nlmsghdr* header, std::map<std::uint64_t, Bytes>& result) {
    auto* message = static_cast<inet_diag_msg*>(NLMSG_DATA(header));
    int left = static_cast<int>(header->nlmsg_len - NLMSG_LENGTH(sizeof *message));
    for (auto* attribute = reinterpret_cast<rtattr*>(message + 1); RTA_OK(attribute, left);
         attribute = RTA_NEXT(attribute, left)) {
        if (attribute->rta_type != INET_DIAG_INFO) continue;
        tcp_info info{};
        std::memcpy(&info, RTA_DATA(attribute), std::min(sizeof info, RTA_PAYLOAD(attribute)));
        const int state = message->idiag_state;
        const bool counts_fin = state == close_wait || state == last_ack || state == closing;
        // The first counts twice a segment that this host drops, and the second a SYN and a FIN.
        const std::uint64_t sent = std::min<std::uint64_t>(
            info.tcpi_bytes_sent - info.tcpi_bytes_retrans,
            info.tcpi_bytes_acked + message->idiag_wqueue - info.tcpi_notsent_bytes);
        result[message->idiag_inode] = {
            sent, info.tcpi_bytes_received - (counts_fin && info.tcpi_bytes_received != 0 ? 1 : 0)};
    }
}

bool dump(int diag, int family, std::map<std::uint64_t, Bytes>& result) {
    struct {
        nlmsghdr header;
        inet_diag_req_v2 query;
    } request{};
    request.header = {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP, 0, 0};
    request.query.sdiag_family = family;
    request.query.sdiag_protocol = IPPROTO_TCP;
    request.query.idiag_ext = 1 << (INET_DIAG_INFO - 1);
    request.query.idiag_states = ~(1U << time_wait);
    if (send(diag, &request, sizeof request, 0) < 0) return false;

    alignas(nlmsghdr) char reply[32768];
    for (ssize_t left = 0; (left = recv(diag, reply, sizeof reply, 0)) > 0;) {
        for (auto* header = reinterpret_cast<nlmsghdr*>(reply); NLMSG_OK(header, left);
             header = NLMSG_NEXT(header, left)) {
            if (header->nlmsg_type == NLMSG_DONE || header->nlmsg_type == NLMSG_ERROR) {
                return *static_cast<int*>(NLMSG_DATA(header)) == 0;
            }
            add_socket(header, result);
        }
    }
    return false;
}

}  // namespace

std::optional<std::map<std::uint64_t, Bytes>> tcp_bytes(const std::string& directory) {
    const Descriptor diag = open_socket_beside(directory, AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG);
    std::map<std::uint64_t, Bytes> result;
    if (!diag || !dump(diag.get(), AF_INET, result)) return std::nullopt;
    dump(diag.get(), AF_INET6, result);  // a kernel may have no IPv6
    return result;
}

}  // namespace rs::tools
