// rdma-core's protocol cannot ask a sender to resend. So when a native socket gives up its queue
// pairs, what they have brought moves to memory that its other holders can read.
#include <fcntl.h>
#include <sys/ioctl.h>

#include "core/base/sys.hpp"
#include "core/datagram/native_socket.hpp"

namespace rs::datagram {

void NativeSocket::evict(status::Reason reason) {
    const guest::Lock lock(mutex());
    withdraw(reason);
    if (reason == status::Reason::no_descriptors) backlog_.close_file();
}

void NativeSocket::process_forking() {
    const guest::Lock lock(mutex());
    if (!closed()) backlog_.open(fd());
}

void NativeSocket::process_spawning() {
    bool inherited = false;
    for (int at = next_descriptor(*this, 0); at >= 0; at = next_descriptor(*this, at + 1))
        inherited = inherited || sys::call(SYS_fcntl, at, F_GETFD) == 0;
    if (inherited && !guest::in_vfork_child()) process_forking();
    backlog_.bequeath(inherited);
    if (!inherited) return;
    {
        const guest::Lock lock(mutex());
        if (phase() != Phase::active) return;
        // The program is most likely a helper, and rdma-core never goes back to UDP.
        bool serves_rdma_core = false;
        activity_->peers.for_each([&](const Peer& peer) {
            serves_rdma_core |= !peer.answers_trials && peer.announced_at != base::Time();
        });
        if (!serves_rdma_core) withdraw(status::Reason::exec);
    }
    await_withdrawal();
}

void NativeSocket::inherit(int backlog) {
    const guest::Lock lock(mutex());
    backlog_.inherit(backlog);
    read_names();
}

void NativeSocket::before_close() {
    {
        const guest::Lock lock(mutex());
        if (closed() || phase() == Phase::dormant || !backlog_.is_open()) return;
        collect();
        if (!has_unread() && activity_->received_at == base::Time()) return;
        withdraw(status::Reason::shared_by_fork);
    }
    await_withdrawal();
}

// By ordinary receives, so that those in the kernel's queue keep their places among them.
void NativeSocket::before_dormant() {
    const auto receive = [this](SharedQueue::Entry& entry) {
        const iovec whole{entry.bytes, sizeof entry.bytes};
        sockaddr_in6 name{};
        msghdr message{&name, sizeof name, nullptr, 0, nullptr, 0, 0};
        Cursor data(&whole, whole.iov_len);
        ssize_t size = DatagramSocket::try_receive(data, message, MSG_DONTWAIT, 0);
        if (size < 0 && size != -EAGAIN) {
            const ssize_t error = size;
            size = DatagramSocket::try_receive(data, message, MSG_DONTWAIT, 0);
            keep_error(error);
        }
        entry.source = {reinterpret_cast<const sockaddr*>(&name), message.msg_namelen};
        entry.size = static_cast<std::size_t>(size);
        return size >= 0;
    };
    if (closed() || !has_unread() || !backlog_.open(fd())) return;
    const int error = std::exchange(error_, 0);
    while (has_unread() && backlog_.add(receive)) continue;
    if (error != 0) error_ = error;
}

ssize_t NativeSocket::try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) {
    ssize_t result = 0;
    const socklen_t name_room = message.msg_namelen;
    const auto read = [&](const SharedQueue::Entry& entry) {
        Cursor target = data;
        message.msg_namelen = name_room;
        result = deliver(entry.source, entry.payload(), target, message, flags);
    };
    if ((flags & MSG_ERRQUEUE) == 0 && backlog_.take((flags & MSG_PEEK) != 0, read)) return result;
    message.msg_namelen = name_room;
    return DatagramSocket::try_receive(data, message, flags, done);
}

std::uint32_t NativeSocket::ready(std::uint32_t wanted) {
    return DatagramSocket::ready(wanted) | (backlog_.empty() ? 0 : POLLIN | POLLRDNORM);
}

int NativeSocket::ioctl(int fd, unsigned long request, void* argument) {
    if (request == FIONREAD && argument != nullptr) {
        const guest::Lock lock(mutex());
        const auto measure = [argument](const SharedQueue::Entry& entry) {
            const auto size = static_cast<int>(entry.payload().size());
            std::memcpy(argument, &size, sizeof size);
        };
        if (backlog_.take(true, measure)) return 0;
    }
    return DatagramSocket::ioctl(fd, request, argument);
}

}  // namespace rs::datagram
