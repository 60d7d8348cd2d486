// Every change of a stream's phase.
#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/guest/spawn.hpp"
#include "core/status/log.hpp"
#include "core/stream/socket.hpp"
#include "core/stream/tuning.hpp"

namespace rs::stream {

using status::Reason;

// From the kernel to a lane.

[[gnu::hot]] void Stream::count_traffic(Direction /*direction*/, std::size_t bytes,
                                        const sockaddr* /*peer*/, socklen_t /*length*/) {
    if (bytes == 0 || BOOST_LIKELY(!promoter_.count(bytes))) return;
    const guest::Lock lock(mutex());
    consider_search();
}

void Stream::review_wait() {
    const guest::Lock lock(mutex());
    if (promoter_.pinned() == Reason::none && promoter_.due() && tcp::has_connected(fd()))
        consider_search();
}

int Stream::review_call(Direction direction, int flags, bool ancillary) {
    if (direction == Direction::send && (flags & MSG_OOB) != 0) {
        leave(Reason::urgent_data);
    } else if (ancillary || (flags & (MSG_FASTOPEN | MSG_ZEROCOPY)) != 0) {
        leave(Reason::socket_option);
    }
    if (!reviews_every_call()) return 0;
    review_wait();
    return policy().require && !ever_promoted_ ? insist_on_lane(direction, flags) : 0;
}

// Under `require`, no byte passes before the connection has had a lane.
int Stream::insist_on_lane(Direction direction, int flags) {
    if (!managed() && !tcp::has_connected(fd())) return 0;
    if (direction == Direction::receive) {
        // The peer may take as long as it likes to speak. An EOF or an error needs no lane.
        const auto arrived = [this] {
            return !managed() || ever_promoted_ || (ready(POLLIN) & POLLIN) != 0 ? 0 : -EAGAIN;
        };
        if (const ssize_t result = block(direction, flags, arrived); result < 0)
            return static_cast<int>(result);
        if (!ever_promoted_ && tcp::unread(fd()) == 0 && !requirement_failed_) return 0;
    }
    const auto settled = [this] {
        ready(0);
        const bool switching = phase_ == Phase::lane && status()->reason == Reason::switching &&
                               session_->handover().sending() == Handover::Sending::tcp;
        return switching || phase_ == Phase::searching ? -EAGAIN : 0;
    };
    if (!requirement_failed_) block_until(base::now() + tuning::require_limit, settled);
    if (ever_promoted_) return 0;

    const guest::Lock lock(mutex());
    if (!requirement_failed_.exchange(true)) {
        const Reason reason = phase_ == Phase::searching
                                  ? details_->lookup->finder().when_unanswered
                                  : status()->reason.load();
        status::log_warning("a lane to %s is required, but %s",
                            base::Address::peer_of(fd()).text().data(), text_of(reason));
        begin(Occasion::blind_holder, reason);
    }
    return -ECONNREFUSED;
}

void Stream::consider_search() {
    if (closed() || !promoter_.due()) return;
    if (phase_ == Phase::listening || promoter_.pinned() != Reason::none)
        return promoter_.suspend();
    if (phase_ != Phase::kernel) return;
    if (!Promoter::is_eager(policy()) && !guest::descriptor_table_is_ready())
        return promoter_.retry_soon();
    if (!details_) details_.reset(new (std::nothrow) Details);
    const Reason refusal =
        !details_ ? Reason::no_memory : promoter_.start(*this, carrier_, details_->lookup);
    if (refusal != Reason::none) return not_found(refusal, true);
    phase_ = Phase::searching;
    if (policy().require && !ever_promoted_) {
        // So that a receive can wait for bytes without taking them.
        if (watch_kernel() == 0) set_managed(true);
    } else {
        set_review_every_call(false);
    }
    report(status::Path::kernel, status::Path::kernel, Reason::searching);
}

void Stream::not_found(Reason reason, bool tried) {
    const bool was_searching = phase_ == Phase::searching;
    if (was_searching) std::exchange(details_->lookup, {})->cancel();
    phase_ = Phase::kernel;
    // The peer may simply not have made its first call yet.
    const bool insists = was_searching && policy().require && !ever_promoted_ &&
                         promoter_.pinned() == Reason::none &&
                         (reason == Reason::peer_silent || reason == Reason::rdma_refused);
    if (insists && promoter_.start(*this, carrier_, details_->lookup) == Reason::none) {
        phase_ = Phase::searching;
        return;
    }
    tried ? promoter_.back_off(policy(), reason) : promoter_.retry_soon();
    if (!policy().require) set_review_every_call(false);
    settle_on_kernel();
    report(status::Path::kernel, status::Path::kernel, reason);
    wake();
}

void Stream::found(std::unique_ptr<Resume> resume, std::uint64_t acknowledged) {
    Reason refusal = promoter_.pinned() != Reason::none ? promoter_.pinned() : carrier_.obstacle();
    if (refusal == Reason::none) refusal = share().claim(resume->traits().dies_with_process);
    if (refusal == Reason::none) {
        Owner& owner = *this;
        if (watch_kernel() == 0)
            session_ =
                base::make_ref<Session>(owner, carrier_, std::move(resume), acknowledged, false);
        if (!session_) refusal = Reason::no_memory;
    }
    if (refusal != Reason::none) {
        share().release();
        // The peer's end of it may have been used and ended already, which meets a requirement.
        if (refusal == Reason::shut_down) ever_promoted_ = true;
        return not_found(refusal, true);
    }
    details_->lookup = {};
    details_->addresses = Addresses(fd());
    phase_ = Phase::lane;
    ever_promoted_ = true;
    set_review_every_call(false);
    set_managed(true);
    advance();
}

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
    if (session_->is_inherited()) return share().depose_owner();
    // One that cannot see the lane must not meet the stream's end ahead of what we still hold.
    const bool holds_some = session_->receiver().in_lane() != 0 || carrier_.keeps_error();
    if (!holds_some || !session_->has_elders() || session_->disconnected())
        return share().release();
    if ((carrier_.dead() || session_->peer_gone()) && share().contested()) share().forfeit();
}

void Stream::end_session() {
    const Handover handover = session_->handover();
    const bool safe =
        session_->safe_for_others() || (!session_->resume().traits().dies_with_process &&
                                        session_->handover().sending() == Handover::Sending::done);
    if (session_->is_inherited() && session_->safe_for_others()) share().depose_owner();
    std::exchange(session_, {})->end();
    phase_ = Phase::kernel;
    carrier_.changed();
    const Reason reason = handover.reason();
    if (handover.hopeless()) promoter_.pin(reason);
    if (reason == Reason::no_descriptors) {
        promoter_.back_off(policy(), reason);
    } else if (promoter_.pinned() == Reason::none) {
        promoter_.restart(policy());
        // The two ends of a one-way stream would reach their thresholds at different times.
        if (reason == Reason::lane_failed) promoter_.resume(policy());
        set_review_every_call(Promoter::is_eager(policy()));
    }
    report(status::Path::kernel, status::Path::kernel,
           promoter_.pinned() != Reason::none ? promoter_.pinned() : reason);
    settle_on_kernel();
    safe || !may_have_other_holders() ? share().release() : share().forfeit();
    notify(POLLIN | POLLOUT);
}

// A socket whose answers still differ from the kernel's is dead, and has no events to watch for.
[[gnu::hot]] void Stream::settle_on_kernel() {
    if (!carrier_.differs()) set_managed(false);
    unwatch_kernel();
}

// Occasions.

void Stream::begin(Occasion occasion, Reason reason) {
    const Plan& plan = plan_for(occasion);
    begun_ = occasion;
    if (is_for_good(occasion)) promoter_.pin(reason);
    if (plan.rest == Plan::Rest::expose && may_have_other_holders()) share().bar();
    if (phase_ == Phase::lane && (reason == Reason::exec || reason == Reason::passed))
        note_given_away();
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
        report(status::Path::kernel, status::Path::kernel, promoter_.pinned());
    }
}

// It naps, because the caller may be a vfork child or a signal handler. Handlers run meanwhile.
void Stream::await(Occasion occasion) {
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

void Stream::finish(Occasion occasion) {
    const Plan& plan = plan_for(occasion);
    if (phase_ == Phase::behind_owner && plan.rest == Plan::Rest::expose)
        follow_owner(Share::Owner::lost_bytes);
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
        plan.closes ? may_have_other_holders() : plan.rest != Plan::Rest::stay;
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
    await(occasion);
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

void Stream::await_return() {
    await(begun_);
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
    const Undo undo = std::exchange(details_->undo, {});
    if (undo.deaf) tcp::set_deaf(fd(), false);
    if (undo.linger) set_linger(*undo.linger);
}

void Stream::process_exiting() {
    const guest::Lock lock(mutex());
    if (!closed() && phase_ != Phase::listening) begin(Occasion::exit, Reason::shut_down);
}

// Only another holder can gain from a wait. A lane outlives its socket long enough to tell the
// peer.
void Stream::before_close() {
    {
        const guest::Lock lock(mutex());
        if (phase_ != Phase::lane || closed() || has_waiters() || !may_have_other_holders()) return;
        begin(Occasion::close, Reason::shut_down);
    }
    await(Occasion::close);
}

[[gnu::hot]] void Stream::on_close() {
    if (BOOST_LIKELY(!details_ && !managed())) return;
    discard_inherited();
    begin(Occasion::close, Reason::shut_down);
    finish(Occasion::close);
    settle_on_kernel();
}

// Forked children.

void Stream::forget_parent() {
    // The parent may still wait for it there, without a call that we would see.
    if (has_registrations() && phase_ != Phase::listening) promoter_.pin(Reason::epoll_hidden);
    Socket::forget_parent();
    if (Session* parents = session_.leak()) details_->inherited = parents;
    if (details_) details_->lookup.leak();
    if (phase_ != Phase::listening && phase_ != Phase::stood_in) phase_ = Phase::kernel;
    promoter_.restart(policy());
    set_review_every_call(Promoter::is_eager(policy()) && phase_ != Phase::listening);
    if (promoter_.pinned() != Reason::none) status()->reason = promoter_.pinned();
    if (phase_ == Phase::listening) status()->reason = Reason::listening;
}

void Stream::discard_inherited() {
    if (!details_) return;
    Session* parents = adopted() ? nullptr : session_.leak();
    if (parents == nullptr) parents = std::exchange(details_->inherited, nullptr);
    if (parents != nullptr) parents->inherit(*this, carrier_, false);
}

[[gnu::hot]] void Stream::meet_owner() {
    if (BOOST_UNLIKELY(!!details_)) {
        const guest::Lock lock(mutex());
        if (Session* parents = std::exchange(details_->inherited, nullptr))
            session_ = parents->inherit(*this, carrier_, true);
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
