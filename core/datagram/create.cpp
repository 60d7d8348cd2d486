#include "core/datagram/create.hpp"

#include "core/datagram/auto_socket.hpp"
#include "core/datagram/native_socket.hpp"

namespace rs::datagram {

base::Ref<Socket> create(int fd, int domain, const config::Policy& policy) {
    status::Reason bar = status::Reason::none;
    if (!policy.via_rdma) {
        bar = policy.via_shm ? status::Reason::rdma_not_allowed : status::Reason::excluded;
    } else if (policy.handshake == config::Handshake::native) {
        // On a host without RDMA a program runs as before, with no header on its datagrams.
        bar = verbs::availability();
        if (bar == status::Reason::none) return base::make_ref<NativeSocket>(fd, domain, policy);
    }
    return base::make_ref<AutoSocket>(fd, domain, policy, bar);
}

std::optional<ino_t> socket_of_backlog(int fd) {
    return SharedQueue::socket_of(fd);
}

base::Ref<Socket> create_inherited(int fd, int domain, const config::Policy& policy, int backlog) {
    base::Ref<NativeSocket> socket = base::make_ref<NativeSocket>(fd, domain, policy);
    if (socket) socket->inherit(backlog);
    return socket;
}

}  // namespace rs::datagram
