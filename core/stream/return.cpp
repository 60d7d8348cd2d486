// The occasions on which a stream goes back to TCP.
#include <fcntl.h>

#include "core/base/futex.hpp"
#include "core/status/log.hpp"
#include "core/stream/stand_in.hpp"
#include "core/stream/stream.hpp"
#include "core/stream/tcp.hpp"

namespace rs::stream {
namespace {

using namespace std::chrono_literals;
using status::Reason;

// How long we wait for the peer to take back a direction. On an exact lane, going on without its
// answer is nearly always right. On RC it ends the connection.
base::Duration patience_with(const Lane& lane) {
    return lane.exact() ? 1s : 15s;
}

}  // namespace

void Stream::pin(Reason reason) {
    if (pinned_ == Reason::none) pinned_ = reason;
    if (promotion_ && !promotion_->lane) return search_failed(pinned_, true);
    // Under a filter, publishing the reason could be fatal.
    if (reason == Reason::seccomp) {
        if (!promotion_ && !is_listener_) status()->reason = pinned_.load();
    } else if (!promotion_ && !is_listener_) {
        report(status::Path::kernel, status::Path::kernel, pinned_);
    }
}

void Stream::stop_sending() {
    Promotion& promotion = *promotion_;
    status()->lane_sent.subtract(
        promotion.sender.stop(*promotion.lane, fd(), promotion.lane_failed));
}

void Stream::hurry_receiver() {
    Promotion& promotion = *promotion_;
    promotion.receiver.stop(*promotion.lane);
    promotion.give_up_at =
        std::min(promotion.give_up_at, base::now() + patience_with(*promotion.lane));
}

void Stream::begin_return(Reason reason) {
    if (with_lane() == nullptr && pending_error_ != 0) {
        hand_back_error();
        become_unmanaged();
    }
    if (!promotion_) return;
    Promotion& promotion = *promotion_;
    if (!promotion.lane) return search_failed(reason, reason != Reason::requested);
    if (promotion.reason == Reason::none) promotion.reason = reason;
    returning_ = true;
    stop_sending();
    if (reason == Reason::requested) {
        promotion.receiver.stop(*promotion.lane);
    } else {
        hurry_receiver();
    }
    advance();
}

void Stream::evict(Reason reason) {
    const guest::Lock lock(mutex());
    if (reason == Reason::epoll_hidden) pin(reason);
    begin_return(reason);
}

bool Stream::leave(Reason reason) {
    {
        const guest::Lock lock(mutex());
        // A listener's connections are new sockets, which inherit only its options.
        if (closed() || (is_listener_ && reason != Reason::socket_option)) return true;
        if (guest::in_vfork_child()) {
            // Its descriptors are not the parent's, so the parent's service thread does it all.
            if (pinned_ == Reason::none) status()->reason = pinned_ = reason;
            if (promotion_) promotion_->asked_to_leave = returning_ = promotion_->post() == 0;
        } else {
            pin(reason);
            kernel_changed();  // a peer's death may not have reached the cache yet
            if (refresh() != nullptr) replace_descriptor();
            begin_return(reason);
        }
    }
    await_return();
    return true;
}

// Polls, because the caller may be a vfork child or a signal handler. The service thread does the
// work.
bool Stream::await_return_until(base::Time deadline) {
    for (base::Duration pause = 20us; returning_;
         pause = std::min<base::Duration>(pause + pause / 4, 10ms)) {
        if (base::now() >= deadline) return false;
        base::nap(pause);
    }
    return true;
}

// If the peer has closed or died and left bytes in an exact lane, nobody can resend them. They go
// into a local connection, which takes the dead one's place.
bool Stream::replace_descriptor() {
    Promotion& promotion = *promotion_;
    Lane& lane = *promotion.lane;
    kernel_changed();  // the FIN may not have been noticed yet
    const std::uint32_t ending = kernel_events() & tcp::ended;
    const PeerState& peer = lane.poll();
    if (!lane.exact() || promotion.receiver.state() != Receiver::State::lane ||
        lane.readable() == 0 || peer.resending || ending != POLLRDHUP || descriptor_count() != 1 ||
        has_registrations() || has_waiters()) {
        return false;
    }
    const int target = fd();
    guest::Fd stand_in;
    if (fill_stand_in(stand_in, target, lane) < 0) return false;
    unwatch_kernel();
    const int close_on_exec =
        (sys::call(SYS_fcntl, target, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0;
    if (sys::call(SYS_dup3, stand_in.get(), target, close_on_exec) < 0) return false;
    end_promotion(Reason::peer_gone);
    return true;
}

void Stream::give_up_receiving() {
    Promotion& promotion = *promotion_;
    const bool unread = promotion.lane->readable() != 0;
    if (promotion.receiver.give_up(*promotion.lane, promotion.lane->poll())) return;
    // Nobody is left to be misled, and our own bytes should still arrive.
    if (promotion.closing && !unread && !may_have_other_holders()) return;
    abort_stream(promotion.lane->poll().gone ? Reason::peer_gone : Reason::peer_silent);
}

void Stream::prepare_to_close() {
    if (pinned_ == Reason::none) pinned_ = Reason::shut_down;
    if (refresh() == nullptr) return begin_return(Reason::shut_down);
    Promotion& promotion = *promotion_;
    Lane& lane = *promotion.lane;
    promotion.closing = true;

    const bool resets = promotion.receiver.state() == Receiver::State::lane &&
                        lane.readable() != 0 && !may_have_other_holders();
    if (lane.exact()) {
        if (resets) {
            // The last close of a socket with unread bytes is a reset, after what TCP takes at
            // once.
            stop_sending();
            promotion.sender.resend(lane, fd(), (kernel_events() & tcp::dead) != 0);
            sys::set_option(fd(), SOL_SOCKET, SO_LINGER, ::linger{1, 0});
            return end_promotion(Reason::shut_down);
        }
        // A resend that does not fit would hold up an exit until the peer reads.
        if (promotion.sender.state() == Sender::State::lane && lane.backlog() != 0 &&
            lane.backlog() > tcp::room(fd())) {
            promotion.sender.abandon();
        }
    } else if (resets) {
        // The return may end before the peer has sent those bytes again, and the kernel would then
        // find none unread.
        set_program_linger({1, 0});
    }
    begin_return(Reason::shut_down);
}

void Stream::process_exiting() {
    const guest::Lock lock(mutex());
    if (promotion_ && !closed()) prepare_to_close();
}

::linger Stream::program_linger() {
    ::linger value{};
    sys::get_option(fd(), SOL_SOCKET, SO_LINGER, value);
    return promotion_->sender.saved_linger().value_or(value);
}

void Stream::set_program_linger(::linger value) {
    std::optional<::linger>& saved = promotion_->sender.saved_linger();
    if (saved) {
        saved = value;
    } else {
        sys::set_option(fd(), SOL_SOCKET, SO_LINGER, value);
    }
}

// A lingering close waits for the return here, and then in the kernel for delivery.
void Stream::before_close() {
    ::linger wanted{};
    {
        const guest::Lock lock(mutex());
        if (with_lane() == nullptr || has_waiters() || closed()) return;
        wanted = program_linger();
        if (wanted.l_onoff == 0 || wanted.l_linger == 0) return;
        prepare_to_close();
    }
    await_return_until(base::now() + std::chrono::seconds(static_cast<unsigned>(wanted.l_linger)));
}

[[gnu::hot]] void Stream::on_close() {
    if (promotion_) prepare_to_close();
    if (with_lane() == nullptr) return become_unmanaged();
    // The service thread makes the last close, and must not wait in it.
    if (program_linger().l_linger != 0) set_program_linger({});
    if (linger() == 0) return promotion_->outlive_close();
    // With no descriptor to spare, the close waits, for as long as the peer is allowed.
    const base::Time deadline = base::now() + patience_with(*promotion_->lane);
    while (with_lane() != nullptr && base::now() < deadline) {
        base::nap(200us);
        kernel_changed();
        advance();
    }
    if (with_lane() != nullptr) abort_stream(Reason::no_descriptors);
}

void Stream::forget_parent() {
    // The parent may still wait for it there, without a call that we would see.
    if (has_registrations() && pinned_ == Reason::none && !is_listener_)
        pinned_ = Reason::epoll_hidden;
    Socket::forget_parent();
    promotion_.leak();
    returning_ = false;
    pending_error_ = 0;
    threshold_.restart(limits(by_shm_));
    set_review_every_call(eager() && !is_listener_);
    if (pinned_ != Reason::none) status()->reason = pinned_.load();
    if (is_listener_) status()->reason = Reason::listening;
}

void Stream::owner_died() {
    status::log_info("resetting a connection: the process that owned its lane has died");
    tcp::reset(fd());
}

}  // namespace rs::stream
