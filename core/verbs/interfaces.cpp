#include "core/verbs/interfaces.hpp"

#include <ifaddrs.h>

#include <algorithm>
#include <memory>
#include <string_view>

#include "core/base/sys.hpp"
#include "core/verbs/library.hpp"

namespace rs::verbs {
namespace {

// A connected UDP socket, or none. Connecting sends nothing, and refuses a broadcast address.
guest::Fd probe_route(const base::Address& local, const base::Address& peer) {
    guest::Fd probe;
    probe.open([&] { return sys::call(SYS_socket, peer.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0); });
    const base::Address from = local.with_port(0);
    if ((local && !local.is_any() &&
         sys::call(SYS_bind, probe.get(), from.get(), from.length()) != 0) ||
        sys::call(SYS_connect, probe.get(), peer.get(), peer.length()) != 0) {
        probe.reset();
    }
    return probe;
}

}  // namespace

Interface Interface::of(int fd) {
    Interface bound;
    socklen_t length = bound.name_.size();
    // It fails once the interface has gone, and no interface can have this name.
    if (sys::call(SYS_getsockopt, fd, SOL_SOCKET, SO_BINDTODEVICE, bound.name_.data(), &length) ==
        -ENODEV) {
        bound.name_ = {'/'};
    }
    return bound;
}

int Interface::addresses(std::vector<base::Address>& found) const {
    ifaddrs* list = nullptr;
    {
        const ForeignCall call;
        if (getifaddrs(&list) != 0) return last_error();
    }
    const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
        const std::string_view label = entry->ifa_name;  // an alias is "eth0:1"
        if (entry->ifa_addr == nullptr ||
            (!is_any() && label.substr(0, label.find(':')) != name_.data())) {
            continue;
        }
        const bool v4 = entry->ifa_addr->sa_family == AF_INET;
        const base::Address address(entry->ifa_addr,
                                    v4 ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
        if (address) found.push_back(address);
    }
    return 0;
}

bool Interface::has(const base::Address& address) const {
    if (is_any()) return true;
    std::vector<base::Address> own;
    addresses(own);
    return std::any_of(own.begin(), own.end(),
                       [&](const base::Address& one) { return one.same_host(address); });
}

base::Address source_address(const base::Address& bound, const base::Address& peer) {
    if (peer.is_multicast() || peer.is_any()) return {};
    return base::Address::local_of(probe_route(bound, peer).get()).with_port(0);
}

std::size_t read_roce_room(const base::Address& local, const base::Address& peer) {
    const bool v4 = peer.family() == AF_INET;
    const int headers = (v4 ? 20 : 40) + 40;  // IP, then UDP and RoCE's own
    int mtu = 0;
    sys::get_option(probe_route(local, peer).get(), v4 ? IPPROTO_IP : IPPROTO_IPV6,
                    v4 ? IP_MTU : IPV6_MTU, mtu);
    return mtu > 2 * headers ? static_cast<std::size_t>(mtu - headers) / 4 * 4 : SIZE_MAX;
}

int connect_tcp_socket(int socket, const base::Address& peer) {
    return sys::call_int(SYS_connect, socket, peer.get(), peer.length());
}

}  // namespace rs::verbs
