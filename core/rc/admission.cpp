#include "core/rc/admission.hpp"

#include <infiniband/ib.h>

#include <cstring>

#include "core/socket/diag.hpp"
#include "core/verbs/device.hpp"

namespace rs::rc {
namespace {

base::Address ip_of(const sockaddr_storage& address) {
    return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

// On iWARP the addresses are those of a TCP connection, which the kernel has checked.
bool stayed_in_host(const rdma_cm_id& request) {
    if (verbs::is_iwarp(request.verbs)) return true;
    const ibv_sa_path_rec* path = request.route.num_paths > 0 ? request.route.path_rec : nullptr;
    return path != nullptr && path->slid == path->dlid &&
           std::memcmp(&path->sgid, &path->dgid, sizeof path->sgid) == 0;
}

// Of the listeners that share a port, the kernel prefers an exact address, and then IPv4.
int rank(const base::Address& bound, int socket_family) {
    return (bound.is_any() ? 0 : 2) + (socket_family == AF_INET ? 1 : 0);
}

int rank_of_kernels_choice(const base::Address& dialled, const base::Address& peer) {
    int found = 0;
    Diag diag(dialled);
    diag.narrow_to(peer.with_port(0));  // which no connection has
    diag.look_up([&found](const nlmsghdr* /*message*/, const inet_diag_msg& listener) {
        found = rank(Diag::own_address(listener), listener.idiag_family);
    });
    return found;
}

}  // namespace

bool admits(const sockaddr_storage& bound, const BindOptions& options,
            const verbs::Interface& interface, const rdma_cm_id& request) {
    if (bound.ss_family == AF_IB) {
        sockaddr_ib name{};
        std::memcpy(&name, &bound, sizeof name);
        return ib_addr_loopback(&name.sib_addr) == 0 || stayed_in_host(request);
    }
    const base::Address own = ip_of(bound);
    const base::Address dialled = ip_of(request.route.addr.src_storage);
    const base::Address peer = ip_of(request.route.addr.dst_storage);
    if (!dialled || dialled.family() != peer.family()) return false;
    const bool both_families = own.family() == AF_INET6 && !options.v6_only.value_or(false);
    const bool covered =
        own.is_any() ? both_families || own.family() == dialled.family() : own.same_host(dialled);
    const bool local_only = dialled.is_loopback() || peer.is_loopback();
    return covered && (!local_only || stayed_in_host(request)) && interface.has(dialled) &&
           (options.listeners_family == AF_UNSPEC || verbs::is_iwarp(request.verbs) ||
            rank_of_kernels_choice(dialled, peer) <= rank(own, options.listeners_family));
}

}  // namespace rs::rc
