#include "core/datagram/options.hpp"

#include <netinet/in.h>

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <span>

#include "core/base/sys.hpp"
#include "rspreload.h"

namespace rs::datagram {
namespace {

bool among(int name, std::initializer_list<int> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
}

// These concern only waiting, buffers, or traffic and errors that the kernel carries anyway.
bool is_harmless(int level, int name) {
    switch (level) {
        case SOL_SOCKET:
            return among(name, {SO_REUSEADDR, SO_RCVBUF, SO_SNDBUF, SO_RCVBUFFORCE, SO_SNDBUFFORCE,
                                SO_RCVTIMEO_OLD, SO_RCVTIMEO_NEW, SO_SNDTIMEO_OLD, SO_SNDTIMEO_NEW,
                                SO_BROADCAST, SO_KEEPALIVE, SO_LINGER, SO_RCVLOWAT, SO_OOBINLINE,
                                SO_NO_CHECK, SO_BUSY_POLL});
        case IPPROTO_IP:
            return among(name, {IP_MTU_DISCOVER, IP_RECVERR, IP_FREEBIND, IP_ADD_MEMBERSHIP,
                                IP_DROP_MEMBERSHIP, IP_MULTICAST_IF, IP_MULTICAST_TTL,
                                IP_MULTICAST_LOOP, IP_MULTICAST_ALL});
        case IPPROTO_IPV6:
            return among(name, {IPV6_V6ONLY, IPV6_MTU_DISCOVER, IPV6_RECVERR, IPV6_JOIN_GROUP,
                                IPV6_LEAVE_GROUP, IPV6_MULTICAST_IF, IPV6_MULTICAST_HOPS,
                                IPV6_MULTICAST_LOOP});
        default:
            return level == RSPRELOAD_SOL;
    }
}

}  // namespace

bool needs_kernel(int level, int name, const void* value, socklen_t length) {
    if (is_harmless(level, name)) return false;
    if (value == nullptr || (level == SOL_SOCKET && among(name, {SO_PEEK_OFF, SO_ATTACH_BPF})) ||
        (level == IPPROTO_IPV6 && name == IPV6_UNICAST_HOPS)) {
        return true;
    }
    // For every other option, zero is the default.
    const std::span bytes(static_cast<const char*>(value),
                          std::min<socklen_t>(length, sizeof(int)));
    return length > sizeof(int) ||
           std::any_of(bytes.begin(), bytes.end(), [](char byte) { return byte != 0; });
}

bool shrinks_queue(int fd, int level, int name, const void* value, socklen_t length) {
    int wanted = 0;
    int present = 0;
    if (level != SOL_SOCKET || !among(name, {SO_RCVBUF, SO_RCVBUFFORCE}) || value == nullptr ||
        length < sizeof wanted) {
        return false;
    }
    std::memcpy(&wanted, value, sizeof wanted);
    // The kernel doubles what it is given.
    return sys::get_option(fd, SOL_SOCKET, SO_RCVBUF, present) == 0 && wanted < present / 2;
}

}  // namespace rs::datagram
