// Reading the kernel's queue and the queue pairs as one, and readiness.
#include <sys/ioctl.h>

#include <algorithm>

#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/datagram/datagram_socket.hpp"

namespace rs::datagram {
namespace {

using Turn = Inbox::Turn;

constexpr std::uint32_t readable = POLLIN | POLLRDNORM;
constexpr std::uint32_t writable = POLLOUT | POLLWRNORM | POLLWRBAND;

}  // namespace

void DatagramSocket::collect() {
    if (!lanes_) return;
    ud::Messages arrived;
    for (const base::Ref<ud::QueuePair>& port : ports()) port->collect(arrived);
    if (arrived.empty()) return;
    while (ud::Message* message = arrived.pop_front()) {
        // An empty one is a peer's flush. The kernel's filter for a connected socket is ours too.
        if (!message->bytes.empty() && !closed() && admit(*message) &&
            (!connected_ || message->source == connected_)) {
            lanes_->inbox.push(*message);
        } else {
            ud::QueuePair::recycle(*message);
        }
    }
    after_admitting();
}

void DatagramSocket::nap() {
    const guest::Critical critical;
    mutex().unlock();
    base::nap(std::chrono::microseconds(50));
    mutex().lock();
    collect();
}

// The resend may come a little after the word that says so.
void DatagramSocket::keep_promise() {
    const base::Time start = base::now();
    for (base::Time hidden_at = start; !closed() && inbox().owes_resend(); nap()) {
        const base::Time now = base::now();
        if (inbox().frozen()) hidden_at = now;
        kernel_changed();
        if (next_turn((kernel_state() & POLLIN) != 0) != Turn::nobody) return;
        if (now > start + answer_time || now > hidden_at + Inbox::longest_hold)
            return inbox().end_promise();
    }
}

void DatagramSocket::discard_unread() {
    lanes_->holding = false;
    while (has_unread()) ud::QueuePair::recycle(lanes_->inbox.pop());
}

Turn DatagramSocket::next_turn(bool kernel_readable) {
    if (!lanes_) return kernel_readable ? Turn::kernel : Turn::nobody;
    Inbox& inbox = this->inbox();
    if (inbox.frozen()) return Turn::nobody;
    if (inbox.waits() && !kernel_readable) {
        kernel_changed();
        kernel_readable = (kernel_state() & POLLIN) != 0;
    }
    const Turn turn = inbox.turn(kernel_readable);
    const bool was_holding = std::exchange(lanes_->holding, turn == Turn::nobody && !inbox.empty());
    if (lanes_->holding) {
        schedule(inbox.front().hold_until);
    } else if (was_holding) {
        notify(POLLIN);
    }
    return turn;
}

std::uint32_t DatagramSocket::ready(std::uint32_t wanted) {
    std::uint32_t events = kernel_state();
    collect();
    if (lanes_ && inbox().frozen() && (events & POLLRDHUP) == 0)
        events = inbox().owes_resend() ? events | readable : events & ~readable;
    if (!backlog_.empty()) events |= readable;
    if (!lanes_) return events;
    if (has_unread() && next_turn((events & POLLIN) != 0) != Turn::nobody) events |= readable;
    if ((events & wanted & readable) != 0) inbox().promise();
    for (const base::Ref<ud::QueuePair>& port : ports()) {
        if (!port->writable()) events &= ~writable;
    }
    return events;
}

void DatagramSocket::arm(std::uint32_t /*wanted*/) {
    if (!lanes_) return;
    for (const base::Ref<ud::QueuePair>& port : ports()) port->arm();
}

ssize_t DatagramSocket::try_receive(Cursor& data, msghdr& message, int flags,
                                    std::size_t /*done*/) {
    base::Address source;
    if ((flags & MSG_ERRQUEUE) != 0) {
        const ssize_t result =
            call_recvmsg(message.msg_iov, message.msg_iovlen, message, flags, source);
        kernel_changed();
        return result;
    }
    collect();
    if (BOOST_UNLIKELY(lanes_ && inbox().owes_resend())) keep_promise();
    if (BOOST_UNLIKELY(!backlog_.empty())) {
        if (const auto result = receive_from_backlog(data, message, flags)) return *result;
    }
    const bool may_wait = (flags & MSG_DONTWAIT) == 0 && !nonblocking();
    // After a datagram from the kernel, trying for another costs no more than asking.
    const bool in_run = last_turn_ == Turn::kernel && !has_unread();
    const std::uint32_t events = in_run ? POLLIN : kernel_state();
    // The kernel reports an error before any datagram. And what we know of its queue may be behind,
    // which matters to a call that will not wait.
    if ((events & POLLERR) != 0 || next_turn((events & POLLIN) != 0) == Turn::kernel ||
        (!may_wait && !has_unread())) {
        const ssize_t result = take_from_kernel(data, message, flags);
        if (result != -EAGAIN || (events & (POLLIN | POLLERR)) != 0) kernel_changed();
        if (result != -EAGAIN) return result;
    }
    if (has_unread() && next_turn(false) == Turn::lane) {
        return receive_from_lane(data, message, flags);
    }
    if (!may_wait || has_unread() || (kernel_events() & POLLRDHUP) == 0) return -EAGAIN;
    message.msg_namelen = 0;
    message.msg_controllen = 0;
    return 0;
}

void DatagramSocket::keep_error(ssize_t result) {
    if (closed()) return;
    error_ = static_cast<int>(result);
    set_managed(true);
    notify(POLLERR);
}

ssize_t DatagramSocket::take_from_kernel(Cursor& data, msghdr& message, int flags) {
    if (keeps_error()) return take_error();
    base::Address source;
    const ssize_t result = receive_from_kernel(data, message, flags, source);
    if (result < 0) {
        if (last_turn_ == Turn::kernel) last_turn_ = Turn::nobody;
        if (lanes_) lanes_->inbox.kernel_empty();
        return result;
    }
    last_turn_ = Turn::kernel;
    if ((flags & MSG_PEEK) != 0) {
        if (lanes_) lanes_->inbox.pin(Turn::kernel);
        return result;
    }
    add_kernel_bytes(static_cast<std::size_t>(result));
    const bool awaited = lanes_ && lanes_->inbox.kernel_read(source);
    backlog_.kernel_read(source);
    if (heard(source, awaited) && lanes_) lanes_->inbox.end_kernel_turn();
    return result;
}

ssize_t DatagramSocket::receive_from_lane(Cursor& data, msghdr& message, int flags) {
    Inbox& inbox = this->inbox();
    const ud::Message& next = inbox.front();
    const ssize_t result = deliver(next.source, next.bytes, data, message, flags);
    last_turn_ = Turn::lane;
    if ((flags & MSG_PEEK) != 0) {
        inbox.pin(Turn::lane);
        return result;
    }
    status()->lane_received.add(next.bytes.size());
    ud::QueuePair::recycle(inbox.pop());
    return result;
}

ssize_t DatagramSocket::deliver(const base::Address& source, ud::Bytes payload, Cursor& data,
                                msghdr& message, int flags) const {
    if (message.msg_name != nullptr)
        source.copy_out(domain_, static_cast<sockaddr*>(message.msg_name), &message.msg_namelen);
    message.msg_controllen = 0;
    message.msg_flags = flags & MSG_CMSG_CLOEXEC;
    return copy_out(payload, data, message, flags);
}

ssize_t DatagramSocket::copy_out(ud::Bytes payload, Cursor& data, msghdr& message, int flags) {
    const std::size_t size = std::min(payload.size(), data.remaining());
    data.fill_from(payload.data(), size);
    if (size < payload.size()) message.msg_flags |= MSG_TRUNC;
    return static_cast<ssize_t>((flags & MSG_TRUNC) != 0 ? payload.size() : size);
}

ssize_t DatagramSocket::call_recvmsg(iovec* vectors, std::size_t count, msghdr& message, int flags,
                                     base::Address& source) {
    sockaddr_in6 name{};
    msghdr own = message;
    own.msg_name = &name;
    own.msg_namelen = sizeof name;
    own.msg_iov = vectors;
    own.msg_iovlen = count;
    const ssize_t result = sys::call(SYS_recvmsg, fd(), &own, flags | MSG_DONTWAIT);
    if (result < 0) return result;
    source = {reinterpret_cast<const sockaddr*>(&name), own.msg_namelen};
    if (message.msg_name != nullptr) {
        std::memcpy(message.msg_name, &name, std::min(message.msg_namelen, own.msg_namelen));
        message.msg_namelen = own.msg_namelen;
    }
    message.msg_controllen = own.msg_controllen;
    message.msg_flags = own.msg_flags;
    return result;
}

int DatagramSocket::ioctl(int fd, unsigned long request, void* argument) {
    if (request != FIONREAD || argument == nullptr || !managed()) {
        return Socket::ioctl(fd, request, argument);
    }
    const guest::Lock lock(mutex());
    if (closed()) return -EBADF;
    collect();
    if (lanes_ && inbox().owes_resend()) keep_promise();
    const int size = next_size();
    std::memcpy(argument, &size, sizeof size);
    return 0;
}

int DatagramSocket::next_size() {
    std::size_t size = 0;
    if (backlog_has_turn() &&
        backlog_.take(true, [&](const SharedQueue::Entry& next) { size = next.payload().size(); }))
        return static_cast<int>(size);
    kernel_changed();
    const Turn turn = next_turn((kernel_state() & POLLIN) != 0);
    // The program will size its buffer by the answer.
    if (lanes_) lanes_->inbox.pin(turn);
    if (turn == Turn::lane) return static_cast<int>(lanes_->inbox.front().bytes.size());
    return turn == Turn::kernel ? kernel_queued() : 0;
}

}  // namespace rs::datagram
