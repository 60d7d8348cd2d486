// When a socket gives up its queue pairs, what they have brought and no sender has resent moves to
// memory that its other holders can read. rdma-core's protocol cannot ask for a resend at all.
#include "core/datagram/datagram_socket.hpp"

namespace rs::datagram {

void DatagramSocket::process_forking() {
    const guest::Lock lock(mutex());
    if (!closed()) backlog_.open(fd(), policy().handshake);
}

void DatagramSocket::inherit(int backlog) {
    const guest::Lock lock(mutex());
    backlog_.inherit(backlog);
    read_names();
}

void DatagramSocket::leave_backlog() {
    while (has_unread() && backlog_.add(inbox().front())) {
        status()->lane_received.add(inbox().front().bytes.size());
        ud::QueuePair::recycle(inbox().pop());
    }
}

bool DatagramSocket::backlog_has_turn() {
    if (backlog_.empty() || (lanes_ && inbox().pinned() != Inbox::Turn::nobody)) return false;
    if (!backlog_.waits()) return true;
    kernel_changed();
    if ((kernel_state() & POLLIN) != 0) return false;
    backlog_.stop_waiting();
    return true;
}

std::optional<ssize_t> DatagramSocket::receive_from_backlog(Cursor& data, msghdr& message,
                                                            int flags) {
    if (!backlog_has_turn()) {
        if (lanes_ && inbox().pinned() == Inbox::Turn::lane) return {};
        if (const ssize_t result = take_from_kernel(data, message, flags); result != -EAGAIN)
            return result;
    }
    ssize_t result = 0;
    const socklen_t name_room = message.msg_namelen;
    const auto read = [&](const SharedQueue::Entry& entry) {
        Cursor target = data;
        message.msg_namelen = name_room;
        result = deliver(entry.source, entry.payload(), target, message, flags);
    };
    if (backlog_.take((flags & MSG_PEEK) != 0, read)) return result;
    message.msg_namelen = name_room;
    return {};
}

}  // namespace rs::datagram
