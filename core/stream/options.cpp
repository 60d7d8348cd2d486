#include "core/stream/options.hpp"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <cstring>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/stream/tcp.hpp"
#include "rspreload.h"

namespace rs::stream {
namespace {

// Linux numbers each level's options from 1. These are the last that have been looked at.
constexpr int last_socket_option = 77;  // SO_PEERPIDFD
constexpr int last_tcp_option = 37;     // TCP_TX_DELAY
constexpr int last_ip_option = 52;      // IP_PROTOCOL
constexpr int last_ipv6_option = 78;    // IPV6_FREEBIND
// TCP_IS_MPTCP, and three timers. Those before them are TCP-AO's.
constexpr int first_later_tcp_option = 43;
constexpr int last_later_tcp_option = 46;

bool is_known(int level, int name) {
    switch (level) {
        case SOL_SOCKET:
            return name <= last_socket_option;
        case IPPROTO_TCP:
            return name <= last_tcp_option ||
                   (name >= first_later_tcp_option && name <= last_later_tcp_option);
        case IPPROTO_IP:
            return name <= last_ip_option || name == tcp::original_destination;
        case IPPROTO_IPV6:
            return name <= last_ipv6_option || name == tcp::original_destination;
        default:
            return level == RSPRELOAD_SOL;
    }
}

// 0 if the kernel is going to refuse it.
template <typename T>
T first_of(const void* value, socklen_t length) {
    T number = 0;
    if (value != nullptr && length >= sizeof number) std::memcpy(&number, value, sizeof number);
    return number;
}

bool socket_option_needs_kernel(int name, const void* value, socklen_t length) {
    switch (name) {
        case SO_RCVLOWAT:
            return first_of<unsigned>(value, length) > 1;
        case SO_TIMESTAMP_OLD:
        case SO_TIMESTAMP_NEW:
        case SO_TIMESTAMPNS_OLD:
        case SO_TIMESTAMPNS_NEW:
        case SO_TIMESTAMPING_OLD:
        case SO_TIMESTAMPING_NEW:
        case SO_LOCK_FILTER:
            return first_of<int>(value, length) != 0;
        case SO_MAX_PACING_RATE:
        case SO_PEEK_OFF:
            return first_of<int>(value, length) != -1;
        case SO_ATTACH_FILTER:
        case SO_ATTACH_BPF:
            return true;
        default:
            return false;
    }
}

bool tcp_option_needs_kernel(int name, const void* value, socklen_t length) {
    switch (name) {
        case TCP_REPAIR:
        case TCP_FASTOPEN_CONNECT:
        case TCP_TX_DELAY:
            return first_of<int>(value, length) != 0;
        case TCP_ULP:
        case TCP_MD5SIG:
        case TCP_MD5SIG_EXT:
            return true;
        default:
            return false;
    }
}

bool needs_kernel(int level, int name, const void* value, socklen_t length) {
    switch (level) {
        case SOL_SOCKET:
            return socket_option_needs_kernel(name, value, length);
        case IPPROTO_TCP:
            return tcp_option_needs_kernel(name, value, length);
        case IPPROTO_IP:
            return name == IP_IPSEC_POLICY || name == IP_XFRM_POLICY;
        case IPPROTO_IPV6:
            return name == IPV6_IPSEC_POLICY || name == IPV6_XFRM_POLICY || name == IPV6_ADDRFORM;
        default:
            return false;
    }
}

}  // namespace

[[gnu::hot]] Need need_of_setting(int level, int name, const void* value, socklen_t length) {
    if (!is_known(level, name)) return Need::unknown;
    return needs_kernel(level, name, value, length) ? Need::kernel : Need::nothing;
}

Need need_of_getting(int level, int name) {
    if (level == IPPROTO_TCP && name == TCP_ZEROCOPY_RECEIVE) return Need::kernel;
    return is_known(level, name) ? Need::nothing : Need::unknown;
}

Need need_of_ioctl(unsigned long request) {
    // The owner of signals, the urgent mark, time stamps, interfaces and routes; and wireless ones.
    const unsigned type = static_cast<unsigned>(request) >> 8 & 0xff;
    const bool known = type == SOCK_IOC_TYPE || type == 0x8b || request == SIOCINQ ||
                       request == SIOCOUTQ || request == FIONBIO || request == FIOASYNC;
    return known ? Need::nothing : Need::unknown;
}

bool has_kernel_option(int fd) {
    const auto needs = [fd](int level, int name) {
        int value = 0;
        return sys::get_option(fd, level, name, value) == 0 &&
               needs_kernel(level, name, &value, sizeof value);
    };
    for (const int name : {SO_RCVLOWAT, SO_TIMESTAMP_OLD, SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_OLD,
                           SO_TIMESTAMPNS_NEW, SO_TIMESTAMPING_OLD, SO_TIMESTAMPING_NEW,
                           SO_LOCK_FILTER, SO_MAX_PACING_RATE, SO_PEEK_OFF}) {
        if (needs(SOL_SOCKET, name)) return true;
    }
    // One that was attached as eBPF cannot be read back.
    socklen_t filter_length = 0;
    const long filter = sys::call(SYS_getsockopt, fd, SOL_SOCKET, SO_GET_FILTER, 0, &filter_length);
    return filter == -EACCES || filter_length != 0 || needs(IPPROTO_TCP, TCP_TX_DELAY);
}

bool replaces_stream(int level, int name) {
    return level == SOL_SOCKET ? name == SO_PEEK_OFF
                               : level == IPPROTO_TCP && (name == TCP_ULP || name == TCP_REPAIR);
}

bool changes_room(int level, int name) {
    return level == SOL_SOCKET ? name == SO_SNDBUF || name == SO_SNDBUFFORCE
                               : level == IPPROTO_TCP && name == TCP_NOTSENT_LOWAT;
}

}  // namespace rs::stream
