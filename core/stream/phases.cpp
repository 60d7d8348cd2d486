// A stream's way back to the kernel, and through a fork.
#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/status/log.hpp"
#include "core/stream/socket.hpp"

namespace rs::stream {

using status::Reason;

// From a lane to the kernel.

Session* Stream::advance() {
    if (BOOST_LIKELY(phase_ != Phase::lane)) return nullptr;
    if (registration_stuck()) {
        begin(Occasion::blind_holder, Reason::epoll_hidden);
    } else {
        session_->advance();
        session_advanced();
    }
    return session_.get();
}

void Stream::on_kernel_event(std::uint32_t events) {
    {
        const guest::Lock lock(mutex());
        // While TCP carries a direction, most events are just its bytes and its room.
        if (phase_ == Phase::lane) {
            session_->refresh();
            if (session_->handover().sending() == Handover::Sending::draining) session_->advance();
            session_advanced();
        }
        if (phase_ == Phase::lane) events = session_->edges_among(events);
    }
    notify(events);
}

void Stream::session_advanced() {
    if (!session_->is_ending()) return;
    // Another holder may use the socket from now on, and change how it blocks.
    if (may_have_other_holders()) share_blocking_mode();
    // A kept error may yet have to go into a stand-in, behind the bytes that came before it.
    if (session_->handover().finished() && !carrier_.keeps_error()) return end_session();
    if (!session_->safe_for_others()) return;
    for (Registration& registration : registrations()) registration.mode_changed();
    if (session_->is_inherited()) return share().depose_owner();
    // One that cannot see the lane must not meet the stream's end ahead of what we still hold.
    const bool holds_some = session_->receiver().in_lane() != 0 || carrier_.keeps_error();
    if (!holds_some || !session_->has_elders() || session_->disconnected()) return end_claim(true);
    if ((carrier_.dead() || session_->peer_gone()) && share().contested()) end_claim(false);
}

void Stream::end_claim(bool is_whole) {
    const bool was_awaited = share().claimed() && share().contested();
    is_whole ? share().release() : share().forfeit();
    if (was_awaited) renew_edges();
}

void Stream::renew_edges() {
    tcp::renew_edges(fd());
}

void Stream::end_session() {
    const Handover handover = session_->handover();
    const bool safe =
        session_->safe_for_others() || (!session_->resume().traits().dies_with_process &&
                                        session_->handover().sending() == Handover::Sending::done);
    if (session_->is_inherited() && session_->safe_for_others()) share().depose_owner();
    const tuning::Traffic by_lane = session_->traffic();
    details_->early.conclude({promoter_.traffic().calls, kernel_bytes()}, by_lane,
                             session_->resume().lane().footprint());
    std::exchange(session_, {})->end();
    phase_ = Phase::kernel;
    // Our answer to TCP's last bytes went by lane, so Nagle's algorithm would hold the peer's next.
    if (!closed()) tcp::acknowledge(fd());
    carrier_.changed();
    const Reason reason = handover.reason();
    if (handover.hopeless()) promoter_.pin(reason);
    details_->takes_turns = reason == Reason::peer_returned || reason == Reason::switched_off;
    details_->last_turn = 0;
    // A server may change its user for every few requests, and each costs it our thread and links.
    const bool is_premature = reason == Reason::single_thread && !Promoter::is_eager(policy()) &&
                              !by_lane.reaches(tuning::search_payoff);
    if (reason == Reason::no_descriptors || is_premature) {
        promoter_.back_off(policy(), reason);
    } else if (promoter_.pinned() == Reason::none || may_be_regained()) {
        promoter_.restart(policy());
        // The two ends of a one-way stream would reach their thresholds at different times.
        if (reason == Reason::lane_failed) promoter_.resume(policy());
        set_review_every_call(Promoter::is_eager(policy()));
    }
    report(status::Path::kernel, status::Path::kernel,
           promoter_.pinned() != Reason::none ? promoter_.pinned() : reason);
    settle_on_kernel();
    end_claim(safe || !may_have_other_holders());
    notify(POLLIN | POLLOUT);
}

// A socket whose answers still differ from the kernel's is dead, and has no events to watch for.
[[gnu::hot]] void Stream::settle_on_kernel() {
    if (BOOST_LIKELY(!carrier_.differs())) {
        set_managed(false);
    } else {
        for (Registration& registration : registrations()) registration.mode_changed();
    }
    unwatch_kernel();
}

// Occasions.

[[gnu::hot]] void Stream::begin(Occasion occasion, Reason reason) {
    const Plan& plan = plan_for(occasion);
    const bool spreads = reason == Reason::exec || reason == Reason::passed;
    if (spreads) gains_holder(reason);
    const bool was_pinned = promoter_.pinned() != Reason::none;
    // It takes the place of any other reason, because it forbids our every system call.
    if (reason == Reason::seccomp) promoter_.unpin();
    if (is_for_good(occasion)) promoter_.pin(reason);
    // We may see no more of its calls.
    if (occasion == Occasion::blind_holder && (!was_pinned || spreads) &&
        phase_ != Phase::listening && (reason != Reason::socket_option || details_)) {
        post_notice(promoter_.pinned());
    }
    if (details_ && plan.send == Plan::Send::end && !guest::in_vfork_child())
        details_->early.stop();
    if (plan.rest == Plan::Rest::expose && forked_since_birth()) share().bar();
    if (phase_ == Phase::lane && spreads) note_given_away();
    if (BOOST_UNLIKELY(guest::in_vfork_child())) {
        if (phase_ == Phase::lane) session_->post(occasion, reason);
        if (phase_ == Phase::kernel) status()->reason = promoter_.pinned();
    } else if (phase_ == Phase::lane) {
        prepare_for(plan, *session_, carrier_, details_->undo);
        session_->occur(occasion, reason);
        session_advanced();
    } else if (phase_ == Phase::searching) {
        if (plan.send == Plan::Send::end) not_found(reason, occasion != Occasion::request);
    } else if (phase_ == Phase::kernel && is_for_good(occasion) && !plan.closes) {
        // Under a filter, publishing the reason could be fatal.
        if (reason == Reason::seccomp) status()->reason = promoter_.pinned();
        if (promoter_.pinned() != Reason::shut_down)
            report(status::Path::kernel, status::Path::kernel, promoter_.pinned());
    }
}

// It naps, because the caller may be a vfork child or a signal handler. Handlers run meanwhile.
void Stream::await_return(Occasion occasion) {
    const Plan& plan = plan_for(occasion);
    if (!managed()) return;
    const bool acts = !guest::in_vfork_child();
    const base::Time deadline = base::now() + tuning::longest_wait;
    for (base::Duration pause = std::chrono::microseconds(20);; pause += pause / 4) {
        {
            const guest::Lock lock(mutex());
            if (closed()) return;
            if (acts) advance();
            // The lane has ended, and this is already the next.
            if (phase_ == Phase::lane && !session_->was_asked_back()) return;
            if (acts && phase_ == Phase::behind_owner) follow_owner(share().ask_owner());
            const bool waits = phase_ == Phase::lane ? must_wait(plan, *session_, carrier_)
                                                     : phase_ == Phase::behind_owner &&
                                                           plan.rest == Plan::Rest::expose &&
                                                           (acts || share().has_owner());
            if (!waits || base::now() >= deadline) return acts ? finish(occasion) : void();
        }
        base::nap(pause = std::min(pause, tuning::draining_tick));
    }
}

[[gnu::hot]] void Stream::finish(Occasion occasion) {
    const Plan& plan = plan_for(occasion);
    if (phase_ == Phase::behind_owner && plan.rest == Plan::Rest::expose)
        follow_owner(Share::Owner::lost_bytes);
    // They learn of a kept error there, and so keep the bytes that came before it.
    const bool others_see_lane = phase_ == Phase::lane && !session_->has_elders();
    if (phase_ == Phase::lane) {
        const Conclusion conclusion =
            conclude(plan, *session_, carrier_, details_->addresses, details_->undo);
        if (conclusion == Conclusion::stood_in) carrier_.forget();
        if (conclusion != Conclusion::lane_stays) {
            promoter_.pin(session_->handover().reason());
            end_session();
        } else if (plan.lane == Plan::Lane::disconnect) {
            details_->unwatched_until = base::now() + tuning::vacancy;
            unwatch_kernel();
            session_advanced();
        }
        if (conclusion == Conclusion::stood_in) phase_ = Phase::stood_in;
    }
    if (BOOST_LIKELY(!carrier_.differs())) return;
    const bool seen_by_others =
        plan.closes ? may_have_other_holders() && !others_see_lane : plan.rest != Plan::Rest::stay;
    if (seen_by_others && phase_ != Phase::lane) carrier_.hand_back_error();
    if (plan.lane == Plan::Lane::drop) carrier_.forget();
    if (phase_ != Phase::lane) settle_on_kernel();
}

void Stream::hand_over(Occasion occasion, Reason reason) {
    {
        const guest::Lock lock(mutex());
        // A listener's connections are new sockets, which inherit only its options.
        if (closed() || (phase_ == Phase::listening && reason != Reason::socket_option)) return;
        begin(occasion, reason);
    }
    await_return(occasion);
}

bool Stream::leave(Reason reason) {
    const Occasion occasion = occasion_for(reason);
    hand_over(is_for_good(occasion) ? occasion : Occasion::blind_holder, reason);
    return true;
}

void Stream::evict(Reason reason) {
    const guest::Lock lock(mutex());
    if (!closed() && phase_ != Phase::listening) begin(occasion_for(reason), reason);
}

void Stream::process_forking() {
    const guest::Lock lock(mutex());
    if (phase_ == Phase::lane) {
        session_->refresh();
        if (session_->receiver().in_lane() != 0) session_->advance();
        session_advanced();
    }
    if (phase_ == Phase::behind_owner) follow_owner(share().ask_owner());
    if (!closed()) finish(Occasion::fork);
}

void Stream::process_execing() {
    const guest::Lock lock(mutex());
    if (!closed()) begin(Occasion::exec, Reason::requested);
}

void Stream::exec_failed() {
    const guest::Lock lock(mutex());
    if (closed() || !details_) return;
    if (std::exchange(details_->undo.deaf, false)) tcp::set_deaf(fd(), false);
    restore_linger();
}

[[gnu::hot]] void Stream::restore_linger() {
    if (const auto linger = std::exchange(details_->undo.linger, {})) set_linger(*linger);
}

void Stream::process_exiting() {
    const guest::Lock lock(mutex());
    if (!closed() && holding_ == Holding::offered) release_to_recipient();
    if (!closed() && phase_ != Phase::listening) begin(Occasion::exit, Reason::shut_down);
    if (details_ && phase_ != Phase::lane) details_->early.conclude(promoter_.traffic(), {});
}

// Only another holder can gain from a wait. A lane outlives its socket long enough to tell the
// peer.
void Stream::before_close() {
    {
        const guest::Lock lock(mutex());
        if (phase_ != Phase::lane || closed() || has_waiters() || !may_have_other_holders()) return;
        begin(Occasion::close, Reason::shut_down);
    }
    await_return(Occasion::close);
}

[[gnu::hot]] void Stream::on_close() {
    if (BOOST_UNLIKELY(holding_ == Holding::offered)) release_to_recipient();
    if (BOOST_LIKELY(!details_ && !managed())) return;
    discard_inherited();
    // Another thread's exec may have found bytes unread that have been read since.
    if (details_) restore_linger();
    begin(Occasion::close, Reason::shut_down);
    finish(Occasion::close);
    if (details_) details_->early.conclude(promoter_.traffic(), {});
    settle_on_kernel();
}

// Forked children.

[[gnu::hot]] void Stream::forget_parent() {
    // The parent may still wait for it there, without a call that we would see.
    if (has_registrations() && phase_ != Phase::listening) promoter_.pin(Reason::epoll_hidden);
    // The parent's children are not this process's.
    if (holding_ == Holding::lent) promoter_.pin_for_good(Reason::exec);
    Socket::forget_parent();
    if (Session* parents = session_.leak()) details_->inherited = parents;
    if (details_) {
        details_->lookup.leak();
        details_->early.forget();
    }
    if (phase_ != Phase::listening && phase_ != Phase::stood_in) phase_ = Phase::kernel;
    promoter_.restart(policy());
    schedule_first_look();
    set_review_every_call(Promoter::is_eager(policy()) && phase_ != Phase::listening);
    if (promoter_.pinned() != Reason::none) status()->reason = promoter_.pinned();
    if (phase_ == Phase::listening) status()->reason = Reason::listening;
}

[[gnu::hot]] void Stream::discard_inherited() {
    if (!details_) return;
    Session* parents = adopted() ? nullptr : session_.leak();
    if (parents == nullptr) parents = std::exchange(details_->inherited, nullptr);
    if (parents != nullptr) parents->inherit(*this, carrier_, false);
}

void Stream::fold_inherited() {
    if (!details_) return;
    adopt();
    const guest::Lock lock(mutex());
    if (details_->inherited != nullptr) details_->inherited->resume().fold();
}

[[gnu::hot]] void Stream::meet_owner() {
    if (BOOST_UNLIKELY(!!details_)) {
        const guest::Lock lock(mutex());
        Session* parents = std::exchange(details_->inherited, nullptr);
        if (parents != nullptr)
            session_ = parents->inherit(*this, carrier_, !share().has_later_owner());
        if (session_ && phase_ != Phase::lane) {
            // The lane is ours as much as the owner's, so this needs no answer from it.
            phase_ = Phase::lane;
            set_managed(true);
            session_->occur(Occasion::second_holder, Reason::shared_by_fork);
            session_advanced();
            share().ask_owner();
            return;
        }
        if (phase_ == Phase::lane) return;
        set_managed(carrier_.differs());
    }
    if (BOOST_LIKELY(!share().has_owner())) return;
    const Share::Owner owner = share().await_owner(
        base::now() + (share().owner_is_lossy() ? tuning::rdma_grace : tuning::shm_grace));
    const guest::Lock lock(mutex());
    follow_owner(owner);
}

void Stream::follow_owner(Share::Owner owner) {
    // One with nothing in flight is as good as gone.
    if (owner == Share::Owner::present && share().overtake_owner()) owner = Share::Owner::died;
    if (owner == Share::Owner::lost_bytes) {
        status::log_info("resetting a connection: the process that had its lane cannot return it");
        carrier_.reset();
    } else if (owner == Share::Owner::died && ZeroLinger(tcp::linger_of(fd())).is_programs()) {
        // It was the owner's.
        sys::set_option(fd(), SOL_SOCKET, SO_LINGER, ::linger{});
    }
    if (phase_ != Phase::kernel && phase_ != Phase::behind_owner) return;
    phase_ = owner == Share::Owner::present ? Phase::behind_owner : Phase::kernel;
    set_managed(phase_ == Phase::behind_owner);
    share_blocking_mode();
}

}  // namespace rs::stream
