// A managed stream's bytes and readiness.
#include "core/base/sys.hpp"
#include "core/stream/stream.hpp"
#include "core/stream/tcp.hpp"

namespace rs::stream {
namespace {

constexpr std::uint32_t input = POLLIN | POLLRDNORM;
constexpr std::uint32_t output = POLLOUT | POLLWRNORM;

}  // namespace

// The rare part of refresh(). `news` is whether the peer has set a flag.
BOOST_NOINLINE Promotion* Stream::catch_up(Promotion* promotion, bool news) {
    // The service thread hears of a reset, or a dying peer's FIN, but maybe after the program has.
    const bool sends = promotion->sender.state() == Sender::State::lane;
    const bool dying = sends && promotion->await_fin_until != base::never;
    if (dying) kernel_changed();
    const bool sends_in_vain = sends && (kernel_events() & (dying ? tcp::ended : tcp::dead)) != 0;
    if (!news && !sends_in_vain) {
        // The lane may just have been drained, and the kernel have had the last word for some time.
        if (promotion->receiver.uses_tcp() || promotion->lane->readable() != 0) return promotion;
        if ((kernel_events() & POLLIN) == 0 && !promotion->lane->poll().gone) return promotion;
    } else if (news) {
        kernel_changed();
    }
    advance();
    return with_lane();
}

ssize_t Stream::try_send(Cursor& data, const msghdr& /*message*/, int flags, std::size_t done) {
    Promotion* promotion = promotion_.get();
    const std::span<const std::byte> bytes = data.piece();
    // A shutdown stops the sender, and a reset makes the kernel socket readable.
    if (promotion != nullptr && promotion->sender.state() == Sender::State::lane &&
        bytes.size() == data.remaining() && !bytes.empty() && (kernel_events() & POLLIN) == 0) {
        const Lane::Shortcut outcome = promotion->lane->write_small(bytes);
        if (BOOST_LIKELY(outcome != Lane::Shortcut::declined)) {
            data = data.first(0);
            status()->lane_sent.add(bytes.size());
            if (BOOST_UNLIKELY(outcome == Lane::Shortcut::written_so_poll)) refresh();
            return static_cast<ssize_t>(bytes.size());
        }
    }
    return send_by_either(data, flags, done);
}

BOOST_NOINLINE ssize_t Stream::send_by_either(Cursor& data, int flags, std::size_t done) {
    Promotion* promotion = refresh();
    if (promotion == nullptr) return send_by_tcp(data, flags, done);
    if (BOOST_UNLIKELY(promotion->shutdown_pending)) return done != 0 ? 0 : raise_sigpipe(flags);
    if (BOOST_UNLIKELY(promotion->sender.uses_tcp())) return send_by_tcp(data, flags, done);
    if (data.empty()) return 0;
    if (BOOST_UNLIKELY(promotion->sender.state() == Sender::State::resending)) return -EAGAIN;

    const std::size_t count = promotion->sender.write(*promotion->lane, data);
    status()->lane_sent.add(count);
    // A peer that has just stopped may not have seen these bytes, and counts on us to resend them.
    refresh();
    if (count != 0) return static_cast<ssize_t>(count);
    return with_lane() != nullptr && !promotion_->sender.uses_tcp()
               ? -EAGAIN
               : send_by_tcp(data, flags, done);
}

ssize_t Stream::send_by_tcp(Cursor& data, int flags, std::size_t done) {
    kernel_changed();
    // The error belongs to the next call.
    if (done != 0 && (pending_error_ != 0 || (kernel_events() & tcp::dead) != 0)) return 0;
    if (pending_error_ != 0) {
        const int error = std::exchange(pending_error_, 0);
        become_unmanaged();
        return error == EPIPE ? raise_sigpipe(flags) : -error;
    }
    const ssize_t result = tcp::send(fd(), data, done != 0 ? flags | MSG_NOSIGNAL : flags);
    kernel_changed();
    if (result > 0) count_managed_traffic(result);
    return result;
}

ssize_t Stream::try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) {
    if (BOOST_UNLIKELY((flags & (MSG_OOB | MSG_ERRQUEUE)) != 0)) {
        kernel_changed();
        return sys::call(SYS_recvmsg, fd(), &message, flags | MSG_DONTWAIT);
    }
    const std::size_t peeked = (flags & MSG_PEEK) != 0 ? done : 0;
    Promotion* promotion = with_lane();
    // With enough known to be there, spare the cache line that the writer is using.
    if (promotion == nullptr || promotion->receiver.state() != Receiver::State::lane ||
        promotion->lane->readable() <= peeked + data.remaining()) {
        promotion = refresh();
    }
    if (promotion == nullptr) return receive_by_tcp(data, flags, done);
    Receiver& receiver = promotion->receiver;
    if (BOOST_LIKELY(receiver.state() == Receiver::State::lane && receiver.tcp_left() <= peeked)) {
        const ssize_t result = receive_by_lane(data, flags, peeked - receiver.tcp_left());
        return result == -EAGAIN && peeked != 0 && (kernel_events() & tcp::ended) != 0 ? 0 : result;
    }
    if (receiver.state() == Receiver::State::resuming) return -EAGAIN;

    // After the peer's FIN, the last word must wait for a look at the lane.
    const bool undecided = receiver.state() == Receiver::State::granted;
    if (undecided && tcp::unread(fd()) == 0) {
        kernel_changed();
        if ((kernel_events() & POLLIN) == 0) return -EAGAIN;
        advance();
        if (with_lane() == nullptr || receiver.state() != Receiver::State::granted) {
            return try_receive(data, message, flags, done);
        }
    }
    const bool catching_up = receiver.state() == Receiver::State::lane;
    Cursor part = catching_up ? data.first(receiver.tcp_left() - peeked) : data;
    const ssize_t count = receive_by_tcp(part, flags, done);
    if (count == 0 && done == 0 && fin_means_reset()) return receive_by_tcp(data, flags, done);
    if (count <= 0) return count;
    data.advance(count);
    if ((flags & MSG_PEEK) == 0) receiver.count_tcp(count);
    // A short read tells the program that nothing more is waiting, so go on into the lane.
    if (data.empty() || (catching_up && !part.empty()) || !(catching_up || undecided)) return count;
    const ssize_t more = try_receive(data, message, flags, done + count);
    return count + std::max<ssize_t>(more, 0);
}

// After a read that found a FIN: whether it came from a peer that died with our bytes unread. The
// connection has then been reset.
bool Stream::fin_means_reset() {
    Promotion* promotion = with_lane();
    if (promotion == nullptr || promotion->sender.state() != Sender::State::lane) return false;
    kernel_changed();
    promotion->lane->check_peer();
    advance();
    return (kernel_events() & POLLERR) != 0;
}

ssize_t Stream::receive_by_lane(Cursor& data, int flags, std::size_t skip) {
    Promotion& promotion = *promotion_;
    if (promotion.lane->readable() <= skip) return -EAGAIN;
    const ReadMode mode = (flags & MSG_PEEK) != 0    ? ReadMode::peek
                          : (flags & MSG_TRUNC) != 0 ? ReadMode::discard
                                                     : ReadMode::consume;
    if (BOOST_UNLIKELY((flags & (MSG_PEEK | MSG_TRUNC)) == (MSG_PEEK | MSG_TRUNC))) {
        const std::size_t count = std::min(data.remaining(), promotion.lane->readable() - skip);
        data.advance(count);
        return static_cast<ssize_t>(count);
    }
    const std::size_t count = promotion.receiver.read(*promotion.lane, data, mode, skip);
    if (mode != ReadMode::peek) status()->lane_received.add(count);
    return static_cast<ssize_t>(count);
}

ssize_t Stream::receive_by_tcp(Cursor& data, int flags, std::size_t done) {
    kernel_changed();
    // EPIPE follows the peer's FIN, and a reader gets the EOF instead.
    const bool failed = pending_error_ != 0 && pending_error_ != EPIPE;
    if ((done != 0 || failed) && tcp::unread(fd()) <= ((flags & MSG_PEEK) != 0 ? done : 0)) {
        // The error belongs to the next call.
        if (done != 0)
            return failed || (kernel_events() & (tcp::ended | POLLPRI)) != 0 ? 0 : -EAGAIN;
        const int error = std::exchange(pending_error_, 0);
        become_unmanaged();
        return -error;
    }
    if ((flags & MSG_PEEK) != 0) return tcp::peek(fd(), data, flags, done);
    const ssize_t result = tcp::receive(fd(), data, flags);
    if (result > 0) count_managed_traffic(result);
    return result;
}

void Stream::count_managed_traffic(std::size_t bytes) {
    add_kernel_bytes(bytes);
    // A long call that began on a lane is all that some connections ever make.
    if (!promotion_ && threshold_.count(bytes)) consider_search();
}

std::uint32_t Stream::ready(std::uint32_t /*wanted*/) {
    Promotion* promotion = refresh();
    std::uint32_t events = kernel_events();
    if (BOOST_UNLIKELY(pending_error_ != 0)) events |= POLLERR;
    if (promotion == nullptr) return events;

    if (!promotion->receiver.uses_tcp()) {
        const bool readable = promotion->receiver.state() == Receiver::State::lane &&
                              promotion->lane->readable() != 0;
        events = (events & ~input) | (readable ? input : 0);
    }
    if (BOOST_UNLIKELY(promotion->shutdown_pending)) return events | output;
    if (!promotion->sender.uses_tcp()) {
        const bool writable =
            promotion->sender.state() == Sender::State::lane && promotion->lane->writable();
        events = (events & ~output) | (writable ? output : 0);
    }
    return events;
}

void Stream::arm(std::uint32_t wanted) {
    if (Promotion* promotion = with_lane()) {
        if (promotion->sender.state() != Sender::State::lane) wanted &= ~output;
        promotion->lane->arm(((wanted & input) != 0 ? POLLIN : 0) |
                             ((wanted & output) != 0 ? POLLOUT : 0));
    }
}

bool Stream::awaits_bell(std::uint32_t wanted) const {
    const Promotion* promotion = with_lane();
    if (promotion == nullptr || promotion->reason != status::Reason::none) return false;
    return (wanted & output) != 0 ? promotion->sender.state() == Sender::State::lane
                                  : !promotion->receiver.uses_tcp();
}

bool Stream::worth_spinning() const {
    const Promotion* promotion = with_lane();
    return promotion != nullptr && promotion->lane->worth_spinning() &&
           (promotion->sender.state() == Sender::State::lane ||
            promotion->receiver.state() == Receiver::State::lane);
}

}  // namespace rs::stream
