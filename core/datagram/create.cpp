#include "core/datagram/create.hpp"

#include "core/datagram/auto_socket.hpp"
#include "core/datagram/native_socket.hpp"

namespace rs::datagram {

os::Ref<Socket> create(int fd, int domain, const config::Policy& policy) {
    os::Reason bar = os::Reason::none;
    if (!policy.via_rdma) {
        bar = policy.via_shm ? os::Reason::rdma_not_allowed : os::Reason::excluded;
    } else if (policy.handshake == config::Handshake::native) {
        // On a host without RDMA a program runs as before, with no header on its datagrams.
        bar = verbs::availability();
        if (bar == os::Reason::none) return os::make_ref<NativeSocket>(fd, domain, policy);
    }
    return os::make_ref<AutoSocket>(fd, domain, policy, bar);
}

}  // namespace rs::datagram
