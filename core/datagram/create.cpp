#include "core/datagram/create.hpp"

#include "core/datagram/auto_socket.hpp"
#include "core/datagram/native_socket.hpp"

namespace rs::datagram {

base::Ref<Socket> create(int fd, int domain, const config::Policy& policy) {
    status::Reason bar = status::Reason::none;
    if (!policy.via_rdma) {
        bar = policy.via_shm ? status::Reason::rdma_not_allowed : status::Reason::excluded;
    } else if (policy.is_native()) {
        // On a host without RDMA a program runs as before, with no header on its datagrams.
        bar = verbs::availability();
        if (bar == status::Reason::none) return base::make_ref<NativeSocket>(fd, domain, policy);
    }
    return base::make_ref<AutoSocket>(fd, domain, policy, bar);
}

bool may_be_inherited(const config::Policy& policy) {
    return policy.is_native() || (policy.via_rdma && verbs::availability() == status::Reason::none);
}

std::optional<ino_t> socket_of_backlog(int fd) {
    const std::optional<SharedQueue::Label> label = SharedQueue::label_of(fd);
    return label ? std::optional(label->socket) : std::nullopt;
}

base::Ref<Socket> create_inherited(int fd, int domain, const config::Policy& policy, int backlog) {
    const std::optional<SharedQueue::Label> label = SharedQueue::label_of(backlog);
    if (!label || label->handshake != policy.handshake) return {};
    base::Ref<DatagramSocket> socket;
    if (policy.is_native()) {
        socket = base::make_ref<NativeSocket>(fd, domain, policy);
    } else {
        socket = base::make_ref<AutoSocket>(fd, domain, policy, status::Reason::exec);
    }
    if (socket) socket->inherit(backlog);
    return socket;
}

}  // namespace rs::datagram
