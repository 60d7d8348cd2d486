#include "core/native/names.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/native/ib_address.hpp"

namespace rs::native {

sockaddr_storage to_storage(const base::Address& address) {
    sockaddr_storage storage{};
    if (address) std::memcpy(&storage, address.get(), address.length());
    return storage;
}

sockaddr_storage wildcard(int family, std::uint16_t port) {
    sockaddr_storage storage{};
    storage.ss_family = family;
    return to_storage(to_ip(storage).with_port(port));
}

base::Address to_ip(const sockaddr_storage& address) {
    return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

int copy_name(const sockaddr_storage& name, int domain, sockaddr* out, socklen_t* length) {
    if (length == nullptr) return -EFAULT;
    if (static_cast<int>(*length) < 0) return -EINVAL;
    if (out == nullptr && *length != 0) return -EFAULT;
    if (domain != AF_IB) {
        to_ip(name).copy_out(domain, out, length);
        return 0;
    }
    const sockaddr_ib address = ib_from_cm(name);
    if (*length != 0) std::memcpy(out, &address, std::min<std::size_t>(*length, sizeof address));
    *length = sizeof address;
    return 0;
}

}  // namespace rs::native
