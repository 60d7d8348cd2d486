// Moves a promoted stream's two directions on, after news from the peer, the kernel or the program.
#include "core/base/sys.hpp"
#include "core/status/log.hpp"
#include "core/stream/stream.hpp"
#include "core/stream/tcp.hpp"

namespace rs::stream {
namespace {

using status::Reason;

// A dying process closes its descriptors one by one.
constexpr base::Duration fin_delay = std::chrono::milliseconds(250);

void give_reason(Promotion& promotion, Reason reason) {
    if (promotion.reason == Reason::none) promotion.reason = reason;
}

}  // namespace

void Stream::advance() {
    if (with_lane() == nullptr) return;
    const base::Ref<Promotion> promotion = promotion_;
    Lane& lane = *promotion->lane;
    const auto states = [&] {
        return std::pair(promotion->sender.state(), promotion->receiver.state());
    };
    const auto before = states();

    // The kernel first: the peer announces in the lane whatever it then does to the socket.
    const std::uint32_t kernel = kernel_events();
    if ((kernel & POLLIN) != 0 && promotion->receiver.state() == Receiver::State::lane)
        lane.check_peer();
    PeerState peer = lane.poll();
    promotion->peer_seen = flags_of(peer);
    if (peer.corrupt) return abort_stream(Reason::peer_misbehaved);
    // A living peer stops its direction before its FIN.
    if (lane.exact() && (kernel & POLLRDHUP) != 0 && !peer.resending &&
        promotion->receiver.state() != Receiver::State::returned) {
        peer.gone = true;
    }
    if (peer.gone) give_reason(*promotion, lane.exact() ? Reason::peer_gone : Reason::lane_failed);
    if (peer.gone && !lane.exact()) promotion->lane_failed = true;
    if (registration_stuck()) {
        pinned_ = Reason::epoll_hidden;
        give_reason(*promotion, Reason::epoll_hidden);
        stop_sending();
        promotion->receiver.stop(lane);
    }

    advance_receiver(peer, kernel);
    if (!is_current(*promotion)) return;
    advance_sender(peer, kernel);
    apply_shutdown();

    if (states() != before) {
        // Each switch reports readiness afresh, or an edge-triggered waiter would miss it.
        kernel_changed();
        notify(POLLIN | POLLOUT);
    }
    if (states() == std::pair(Sender::State::returned, Receiver::State::returned)) {
        end_promotion(promotion->reason == Reason::none ? Reason::peer_returned
                                                        : promotion->reason);
    } else {
        report_paths();
    }
}

void Stream::advance_receiver(const PeerState& peer, std::uint32_t kernel) {
    Promotion& promotion = *promotion_;
    Receiver& receiver = promotion.receiver;
    Lane& lane = *promotion.lane;
    if (receiver.state() == Receiver::State::kernel && !kernel_in_use(Direction::receive) &&
        !receiver.grant(lane, fd())) {
        give_reason(promotion, Reason::shut_down);
        receiver.stop(lane);
    }
    // An RC peer that has gone will resend unasked, and one that has not must be told.
    if (receiver.state() == Receiver::State::granted && (kernel & tcp::ended) != 0 &&
        !lane.exact()) {
        receiver.stop(lane);
    }
    const bool was_resuming = receiver.state() == Receiver::State::resuming;
    const Receiver::Verdict verdict = receiver.advance(lane, peer, fd(), kernel);
    if (was_resuming || receiver.state() == Receiver::State::resuming) kernel_changed();
    if (verdict == Receiver::Verdict::violation) return abort_stream(Reason::peer_misbehaved);
    if (verdict == Receiver::Verdict::lane_failed) {
        promotion.lane_failed = true;
        give_reason(promotion, Reason::lane_failed);
    }
    if (receiver.state() == Receiver::State::returned) {
        give_reason(promotion, peer.stopped_receiving || (kernel & POLLRDHUP) == 0
                                   ? Reason::peer_returned
                                   : Reason::shut_down);
    } else if (promotion.give_up_at != base::never) {
        const bool hopeless = lane.exact() && peer.gone && !peer.resending;
        if (hopeless || base::now() >= promotion.give_up_at) {
            give_up_receiving();
        } else {
            promotion.post_at(promotion.give_up_at);
        }
    }
}

void Stream::advance_sender(const PeerState& peer, std::uint32_t kernel) {
    Promotion& promotion = *promotion_;
    Sender& sender = promotion.sender;
    Lane& lane = *promotion.lane;
    bool connection_dead = (kernel & tcp::dead) != 0;

    if (sender.state() == Sender::State::lane && lane.exact() && peer.gone &&
        !peer.stopped_receiving && !connection_dead && lane.backlog() != 0 &&
        promotion.receiver.tcp_left() == 0) {
        // It died with bytes unread. Its kernel did not know of them, or it would send a reset in
        // place of the FIN that is about to come, unless another process holds the socket.
        if ((kernel & POLLRDHUP) != 0 && !peer.resending) {
            tcp::reset(fd());
            kernel_changed();
            connection_dead = true;
        } else if ((kernel & POLLRDHUP) == 0) {
            promotion.await_fin_until =
                std::min(promotion.await_fin_until, base::now() + fin_delay);
            if (base::now() < promotion.await_fin_until)
                return promotion.post_at(promotion.await_fin_until);
        }
    }
    if (peer.stopped_receiving || peer.gone || promotion.lane_failed || connection_dead) {
        give_reason(promotion, Reason::peer_returned);
        stop_sending();
    } else if (sender.state() == Sender::State::kernel && peer.granted &&
               !kernel_in_use(Direction::send) && !sender.commit(lane, fd())) {
        give_reason(promotion, Reason::shut_down);
        stop_sending();
    }
    if (sender.state() == Sender::State::resending) {
        const int error =
            sender.resend(lane, fd(), connection_dead || (kernel_events() & tcp::dead) != 0);
        if (error != 0) pending_error_ = error;
        kernel_changed();
    }
}

void Stream::apply_shutdown() {
    if (!promotion_->shutdown_pending || promotion_->sender.state() != Sender::State::returned)
        return;
    sys::call(SYS_shutdown, fd(), SHUT_WR);
    promotion_->shutdown_pending = false;
    kernel_changed();
    wake();
}

void Stream::report_paths() {
    const Promotion& promotion = *promotion_;
    const status::Path path = promotion.lane->path();
    const bool sends = promotion.sender.state() == Sender::State::lane;
    const bool receives = promotion.receiver.state() == Receiver::State::lane;
    const Reason partial = promotion.reason != Reason::none ? promotion.reason : Reason::switching;
    report(sends ? path : status::Path::kernel, receives ? path : status::Path::kernel,
           sends && receives ? Reason::none : partial);
}

void Stream::abort_stream(Reason reason) {
    status::log_info("resetting the connection to %s: %s", promotion_->endpoints.peer.text().data(),
                     text_of(reason));
    pinned_ = reason;
    tcp::reset(fd());
    stop_sending();
    promotion_->sender.resend(*promotion_->lane, fd(), true);
    end_promotion(reason);
}

void Stream::end_promotion(Reason reason) {
    std::exchange(promotion_, {})->end();
    kernel_changed();
    if (pinned_ != Reason::none) {
        reason = pinned_;
    } else if (reason == Reason::no_descriptors) {
        threshold_.back_off(limits(by_shm_));
    } else {
        threshold_.restart(limits(by_shm_));
        set_review_every_call(eager());
    }
    report(status::Path::kernel, status::Path::kernel, reason);
    become_unmanaged();
    // Not earlier: a waiting child may at once change the blocking mode, which a managed call
    // caches.
    share().release();
    if (closed()) stop_lingering();
    returning_ = false;
    notify(POLLIN | POLLOUT);
}

// The kernel must report it in our place, or a short stream would end in a clean EOF.
[[gnu::hot]] void Stream::hand_back_error() {
    const int error = std::exchange(pending_error_, 0);
    // EPIPE is a reset after the peer's FIN, so the stream is whole.
    if (error == 0 || error == EPIPE || (closed() && !may_have_other_holders())) return;
    tcp::reset(fd());
    kernel_changed();
}

[[gnu::hot]] void Stream::become_unmanaged() {
    if (with_lane() != nullptr || (pending_error_ != 0 && !closed() && !returning_)) return;
    hand_back_error();
    set_managed(false);
    unwatch_kernel();
}

void Stream::on_kernel_event(std::uint32_t events) {
    {
        const guest::Lock lock(mutex());
        advance();
        // The idle kernel socket is always writable, which says nothing about the lane.
        const Promotion* promotion = with_lane();
        if (promotion != nullptr && !promotion->sender.uses_tcp() && (events & tcp::dead) == 0)
            events &= ~POLLOUT;
    }
    notify(events);
}

}  // namespace rs::stream
