#include "core/datagram/source_address.hpp"

#include "core/base/sys.hpp"
#include "core/guest/fd.hpp"

namespace rs::datagram {

bool is_multicast(const base::Address& address) {
    const in6_addr host = address.as_v6();
    return address.family() == AF_INET ? IN_MULTICAST(ntohl(host.s6_addr32[3]))
                                       : IN6_IS_ADDR_MULTICAST(&host);
}

base::Address source_address(const base::Address& bound, const base::Address& peer) {
    if (is_multicast(peer) || peer.is_any()) return {};
    guest::Fd probe;
    const int error = probe.open(
        [&peer] { return sys::call(SYS_socket, peer.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0); });
    if (error != 0) return {};
    const base::Address from = bound.with_port(0);
    if (bound && !bound.is_any() &&
        sys::call(SYS_bind, probe.get(), from.get(), from.length()) != 0) {
        return {};
    }
    // This sends nothing. Without SO_BROADCAST it refuses a broadcast address.
    if (sys::call(SYS_connect, probe.get(), peer.get(), peer.length()) != 0) return {};
    return base::Address::local_of(probe.get()).with_port(0);
}

}  // namespace rs::datagram
