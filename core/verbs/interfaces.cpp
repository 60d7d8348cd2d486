#include "core/verbs/interfaces.hpp"

#include <ifaddrs.h>

#include <algorithm>
#include <memory>
#include <string_view>

#include "core/base/sys.hpp"
#include "core/verbs/library.hpp"

namespace rs::verbs {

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

}  // namespace rs::verbs
