#include "core/rc/admission.hpp"

#include <infiniband/ib.h>

#include <cstring>

namespace rs::rc {
namespace {

base::Address ip_of(const sockaddr_storage& address) {
    return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

// On iWARP the addresses are those of a TCP connection, which the kernel has checked.
bool stayed_in_host(const rdma_cm_id& request) {
    if (request.verbs->device->transport_type == IBV_TRANSPORT_IWARP) return true;
    const ibv_sa_path_rec* path = request.route.num_paths > 0 ? request.route.path_rec : nullptr;
    return path != nullptr && path->slid == path->dlid &&
           std::memcmp(&path->sgid, &path->dgid, sizeof path->sgid) == 0;
}

}  // namespace

bool admits(const sockaddr_storage& bound, bool v6_only, const verbs::Interface& interface,
            const rdma_cm_id& request) {
    if (bound.ss_family == AF_IB) {
        sockaddr_ib name{};
        std::memcpy(&name, &bound, sizeof name);
        return ib_addr_loopback(&name.sib_addr) == 0 || stayed_in_host(request);
    }
    const base::Address own = ip_of(bound);
    const base::Address dialled = ip_of(request.route.addr.src_storage);
    const base::Address peer = ip_of(request.route.addr.dst_storage);
    if (!dialled || dialled.family() != peer.family()) return false;
    const bool both_families = own.family() == AF_INET6 && !v6_only;
    const bool covered =
        own.is_any() ? both_families || own.family() == dialled.family() : own.same_host(dialled);
    const bool local_only = dialled.is_loopback() || peer.is_loopback();
    return covered && (!local_only || stayed_in_host(request)) && interface.has(dialled);
}

}  // namespace rs::rc
