// The calls that move or count a stream's bytes.
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/guest/bad_buffer.hpp"
#include "core/stream/socket.hpp"

namespace rs::stream {
namespace {

using status::Reason;

// Runs a send or receive that may copy to or from a lane. A lane moves `data` only past the bytes
// that it has dealt with in full. `count` is told how many those were, after a fault.
template <typename Transfer, typename Count>
BOOST_FORCEINLINE ssize_t minding_faults(const msghdr& message, const Cursor& data,
                                         Transfer transfer, Count count) {
    const std::size_t wanted = data.remaining();
    try {
        const guest::CopyingScope scope(message);
        return transfer();
    } catch (const guest::BadBuffer&) {
        const std::size_t moved = wanted - data.remaining();
        count(moved);
        return moved != 0 ? static_cast<ssize_t>(moved) : -EFAULT;
    }
}

int give_count(std::size_t count, void* target) {
    const int value = static_cast<int>(count);
    iovec piece{target, sizeof value};
    Cursor data(&piece, sizeof value);
    const auto copy = [&] {
        data.fill_from(reinterpret_cast<const std::byte*>(&value), sizeof value);
        return ssize_t{0};
    };
    return static_cast<int>(minding_faults({nullptr, 0, &piece, 1, nullptr, 0, 0}, data, copy,
                                           [](std::size_t /*moved*/) {}));
}

}  // namespace

void Stream::set_cork(const void* value) {
    int corked = 0;
    std::memcpy(&corked, value, sizeof corked);
    const guest::Lock lock(mutex());
    corked_ = corked != 0;
    if (!corked_) release_cork();
}

void Stream::release_cork() {
    if (!in_hold_) return;
    in_hold_ = false;
    details_->cork.release(base::now());
    if (phase_ == Phase::lane && session_->holds_back()) {
        // Answers that come by lane acknowledge nothing, which Nagle's algorithm would wait for.
        tcp::push(fd());
        session_->hold_back(false);
        advance();
    }
}

BOOST_FORCEINLINE ssize_t Stream::send_with_lane(Cursor& data, const msghdr& message, int flags,
                                                 std::size_t done) {
    const ssize_t result = minding_faults(
        message, data, [&] { return session_->send(data, message, flags, done); },
        [this](std::size_t moved) { status()->lane_sent.add(moved); });
    if (BOOST_UNLIKELY(session_->is_ending())) session_advanced();
    return result;
}

BOOST_NOINLINE ssize_t Stream::send_corked(Cursor& data, const msghdr& message, int flags,
                                           std::size_t done) {
    const bool holds = corked_ || (flags & MSG_MORE) != 0;
    if (holds) {
        in_hold_ = true;
        const bool by_tcp = details_->cork.hold(data.remaining(), base::now());
        if (by_tcp != session_->holds_back()) {
            session_->hold_back(by_tcp);
            if (by_tcp && session_->handover().sending() == Handover::Sending::lane)
                ++status()->pauses;
            by_tcp ? begin(Occasion::room_changes, Reason::none) : void(advance());
        }
    }
    const ssize_t result = phase_ == Phase::lane
                               ? send_with_lane(data, message, flags, done)
                               : after_tcp(carrier_.send(data, message, flags, done));
    if (!holds) release_cork();
    return result;
}

int Stream::ioctl(int fd, unsigned long request, void* argument) {
    const bool about_queue = request == SIOCINQ || request == SIOCOUTQ || request == SIOCOUTQNSD;
    if (!about_queue || !managed())
        return after_call(need_of_ioctl(request), Socket::ioctl(fd, request, argument));
    const guest::Lock lock(mutex());
    ready(request == SIOCINQ ? POLLIN : 0);
    if (request == SIOCINQ && phase_ == Phase::lane && session_->receiver().on_lane() &&
        argument != nullptr)
        return give_count(session_->receiver().in_lane(), argument);
    const int result = Socket::ioctl(fd, request, argument);
    if (result < 0 || phase_ != Phase::lane) return result;
    int& count = *static_cast<int*>(argument);
    const Handover::Sending sending = session_->handover().sending();
    if (request == SIOCINQ) {
        count = static_cast<int>(session_->receiver().unread(count));
    } else if (sending == Handover::Sending::lane || sending == Handover::Sending::resending) {
        count += static_cast<int>(session_->resume().undelivered());
    }
    return 0;
}

[[gnu::hot]] ssize_t Stream::try_send(Cursor& data, const msghdr& message, int flags,
                                      std::size_t done) {
    if (BOOST_LIKELY(phase_ == Phase::lane)) {
        if (BOOST_UNLIKELY((flags & MSG_MORE) != 0 || corked_ || in_hold_))
            return send_corked(data, message, flags, done);
        return send_with_lane(data, message, flags, done);
    }
    if (phase_ == Phase::behind_owner) follow_owner(share().ask_owner());
    if (phase_ == Phase::behind_owner) return -EAGAIN;
    return send_by_kernel(data, message, flags, done);
}

std::size_t Stream::send_cached(const FileRange& range) {
    const guest::Lock lock(mutex());
    if (phase_ != Phase::lane || closed() || corked_ || in_hold_) return 0;
    const std::size_t count = session_->send_cached(range);
    session_advanced();
    return count;
}

ssize_t Stream::try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) {
    if (BOOST_UNLIKELY((flags & (MSG_OOB | MSG_ERRQUEUE)) != 0)) {
        carrier_.changed();
        return sys::call(SYS_recvmsg, fd(), &message, flags | MSG_DONTWAIT);
    }
    if (BOOST_LIKELY(phase_ == Phase::lane)) {
        const ssize_t result = minding_faults(
            message, data, [&] { return session_->receive(data, flags, done); },
            [this](std::size_t moved) {
                status()->lane_received.add(moved);
                notify(POLLIN);
            });
        if (BOOST_UNLIKELY(session_->is_ending())) session_advanced();
        return result;
    }
    if (phase_ == Phase::behind_owner) follow_owner(share().ask_owner());
    if (phase_ == Phase::behind_owner) return -EAGAIN;
    const ssize_t result = carrier_.receive(data, flags, done);
    return (flags & MSG_PEEK) != 0 && result > 0 ? result : after_tcp(result);
}

void Stream::keep_error(ssize_t result) {
    if (closed()) return;
    carrier_.keep_error(result);
    if (carrier_.differs()) set_managed(true);
}

void Stream::fill_control(msghdr& message) {
    const std::size_t room = std::exchange(message.msg_controllen, 0);
    const guest::Lock lock(mutex());
    if (closed()) return;
    if (reports_queue_ == Setting::unknown) {
        int on = 0;
        sys::get_option(fd(), IPPROTO_TCP, TCP_INQ, on);
        reports_queue_ = on != 0 ? Setting::on : Setting::off;
    }
    if (reports_queue_ == Setting::off) return;
    constexpr std::size_t whole = CMSG_LEN(sizeof(int));
    if (message.msg_control == nullptr || room < whole) message.msg_flags |= MSG_CTRUNC;
    if (message.msg_control == nullptr || room < sizeof(cmsghdr)) return;
    const cmsghdr header{std::min(room, whole), IPPROTO_TCP, TCP_CM_INQ};
    const int queued = count_queued();
    auto* control = static_cast<std::byte*>(message.msg_control);
    std::memcpy(control, &header, sizeof header);
    std::memcpy(control + sizeof header, &queued, header.cmsg_len - sizeof header);
    message.msg_controllen = std::min(room, CMSG_SPACE(sizeof queued));
}

// As in TCP, the stream's end counts as a byte, so that a program which stops at 0 reads on.
int Stream::count_queued() {
    const std::uint32_t events = ready(POLLIN);
    if ((events & POLLIN) == 0) return 0;
    const bool by_lane = phase_ == Phase::lane && session_->receiver().on_lane();
    const std::size_t in_tcp = by_lane ? 0 : tcp::unread(fd());
    const std::size_t all = phase_ == Phase::lane ? session_->receiver().unread(in_tcp) : in_tcp;
    return std::max(static_cast<int>(all), 1);
}

}  // namespace rs::stream
