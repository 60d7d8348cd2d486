#include "core/native/ib_address.hpp"

#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string>

#include "core/base/sys.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/small_file.hpp"
#include "core/native/names.hpp"

namespace rs::native {
namespace {

// Streams live in the port space RDMA_PS_TCP.
constexpr std::uint64_t stream_services = 0x0106'0000;
constexpr std::uint64_t port_bits = 0xffff;
constexpr std::uint16_t default_partition = 0xffff;

std::string first_line(const std::string& path) {
    char buffer[64];
    const std::string_view text = guest::read_file(path.c_str(), buffer);
    return std::string(text.substr(0, text.find('\n')));
}

std::vector<std::string> paths_in(const std::string& path) {
    std::vector<std::string> paths;
    guest::Fd directory;
    directory.open(
        [&] { return sys::call(SYS_openat, AT_FDCWD, path.c_str(), O_RDONLY | O_CLOEXEC); });
    if (!directory) return paths;
    alignas(dirent64) std::array<char, 1024> entries{};
    long size = 0;
    while ((size = sys::call(SYS_getdents64, directory.get(), &entries, entries.size())) > 0) {
        for (long at = 0; at < size;) {
            const auto* entry = reinterpret_cast<const dirent64*>(&entries[at]);
            if (entry->d_name[0] != '.') paths.push_back(path + '/' + entry->d_name);
            at += entry->d_reclen;
        }
    }
    return paths;
}

// A host with both kinds of port tells them apart by the subnet prefix.
bool is_roce(const ib_addr& gid, const std::vector<Port>& ports) {
    bool any_roce = false;
    for (const Port& port : ports) {
        if (!port.infiniband && ib_addr_cmp(&port.gid, &gid) == 0) return true;
        any_roce = any_roce || !port.infiniband;
    }
    const bool needs_no_subnet = ib_addr_any(&gid) != 0 || ib_addr_loopback(&gid) != 0;
    return any_roce && std::none_of(ports.begin(), ports.end(), [&](const Port& port) {
               return port.infiniband &&
                      (needs_no_subnet || port.gid.sib_subnet_prefix == gid.sib_subnet_prefix);
           });
}

// A link-local GID needs an interface: its own port's, that of the port that the scope names, or
// else the first.
std::uint32_t interface_for(const sockaddr_ib& address, const std::vector<Port>& ports) {
    std::uint32_t chosen = 0;
    for (const Port& port : ports) {
        if (port.infiniband) continue;
        if (ib_addr_cmp(&port.gid, &address.sib_addr) == 0) return port.interface;
        if (chosen == 0 || port.gid.sib_interface_id == address.sib_scope_id) {
            chosen = port.interface;
        }
    }
    return chosen;
}

}  // namespace

std::vector<Port> local_ports(const char* directory) {
    const std::string root = directory;
    std::vector<Port> ports;
    for (const std::string& device : paths_in(root + "/infiniband")) {
        if (first_line(device + "/node_type").ends_with("RNIC")) continue;  // iWARP has no GIDs
        for (const std::string& path : paths_in(device + "/ports")) {
            Port& port = ports.emplace_back();
            port.infiniband = first_line(path + "/link_layer") == "InfiniBand";
            inet_pton(AF_INET6, first_line(path + "/gids/0").c_str(), &port.gid);
            std::string index = root + "/net/";
            index += first_line(path + "/gid_attrs/ndevs/0") + "/ifindex";
            port.interface = guest::read_number(index.c_str()).value_or(0);
        }
    }
    return ports;
}

int ib_to_cm(const sockaddr* address, socklen_t length, End end, const std::vector<Port>& ports,
             sockaddr_storage& result) {
    if (address == nullptr) return -EFAULT;
    if (length < sizeof address->sa_family) return -EINVAL;
    if (address->sa_family != AF_IB) return -EAFNOSUPPORT;
    if (length < sizeof(sockaddr_ib)) return -EINVAL;
    sockaddr_ib given{};
    std::memcpy(&given, address, sizeof given);

    // The mask says which bits a bind cares about. A connect names one service.
    const std::uint64_t mask = end == End::local ? be64toh(given.sib_sid_mask) : ~std::uint64_t{0};
    const std::uint64_t service = be64toh(given.sib_sid) & mask;
    if ((service & ~port_bits) != (stream_services & mask)) return -EINVAL;

    result = {};
    if (!is_roce(given.sib_addr, ports)) {
        if (end == End::remote) given.sib_sid_mask = mask;
        std::memcpy(&result, &given, sizeof given);
        return 0;
    }
    sockaddr_in6 ip{};
    ip.sin6_family = AF_INET6;
    ip.sin6_port = htons(service & port_bits);
    std::memcpy(&ip.sin6_addr, &given.sib_addr, sizeof ip.sin6_addr);
    if (IN6_IS_ADDR_LINKLOCAL(&ip.sin6_addr)) ip.sin6_scope_id = interface_for(given, ports);
    result = to_storage(base::Address(reinterpret_cast<const sockaddr*>(&ip), sizeof ip));
    return 0;
}

sockaddr_ib ib_from_cm(const sockaddr_storage& address) {
    sockaddr_ib result{};
    if (address.ss_family == AF_IB) {
        std::memcpy(&result, &address, sizeof result);
        return result;
    }
    const base::Address ip = to_ip(address);
    result.sib_family = AF_IB;
    result.sib_pkey = default_partition;
    if (ip && !ip.is_any()) {
        const in6_addr gid = ip.as_v6();
        std::memcpy(&result.sib_addr, &gid, sizeof gid);
    }
    result.sib_sid = htobe64(stream_services | ip.port());
    result.sib_sid_mask = htobe64(ip.port() == 0 ? ~port_bits : ~std::uint64_t{0});
    return result;
}

}  // namespace rs::native
