// A stream's way from the kernel to a lane.
#include "core/base/tuning.hpp"
#include "core/guest/spawn.hpp"
#include "core/status/log.hpp"
#include "core/status/off_switch.hpp"
#include "core/stream/custody.hpp"
#include "core/stream/socket.hpp"

namespace rs::stream {

using status::Reason;

[[gnu::hot]] void Stream::count_traffic(Direction direction, std::size_t bytes,
                                        const sockaddr* /*peer*/, socklen_t /*length*/) {
    if (bytes == 0 || BOOST_LIKELY(!promoter_.count(bytes))) return;
    const guest::Lock lock(mutex());
    if (phase_ != Phase::searching) return consider_search();
    if (direction == Direction::send) hold_writes();
}

// A call that began on a lane may go on by TCP for the rest of the connection's life, so its bytes
// count towards the next lane.
[[gnu::hot]] ssize_t Stream::after_tcp(ssize_t result) {
    if (phase_ != Phase::kernel) return result;
    if (managed()) settle_on_kernel();
    if (result > 0 && promoter_.count(result)) consider_search();
    return result;
}

[[gnu::hot]] bool Stream::takes_long_call(std::size_t length) {
    const guest::Lock lock(mutex());
    if (!may_promote_within(length)) return false;
    share_blocking_mode();
    return true;
}

[[gnu::hot]] bool Stream::may_promote_within(std::size_t length) const {
    if (promoter_.pinned() != Reason::none) return false;
    if (phase_ != Phase::kernel) return phase_ == Phase::searching;
    const bool doubts = details_ && details_->early.doubts();
    return length > (doubts ? tuning::search_payoff.bytes : tuning::longest_whole_call) &&
           promoter_.traffic().bytes < tuning::rdma_threshold.bytes + tuning::tcp_piece;
}

[[gnu::hot]] ssize_t Stream::send_by_kernel(Cursor& data, const msghdr& message, int flags,
                                            std::size_t done) {
    if (phase_ == Phase::searching && details_->lookup->holds_writes())
        return data.empty() ? 0 : -EAGAIN;
    Cursor piece =
        data.first(may_promote_within(data.remaining()) ? tuning::tcp_piece : data.remaining());
    const ssize_t result = carrier_.send(piece, message, flags, done);
    if (result > 0) data.advance(result);
    return after_send_by_kernel(result);
}

[[gnu::hot]] ssize_t Stream::after_send_by_kernel(ssize_t result) {
    if (phase_ == Phase::searching && result > 0 && promoter_.count(result)) hold_writes();
    return after_tcp(result);
}

// To the program, the socket is full.
void Stream::hold_writes() {
    promoter_.suspend();
    if (guest::in_vfork_child() || watch_kernel() < 0) return;
    details_->lookup->hold_writes();
    set_managed(true);
}

void Stream::hold_ended() {
    if (!policy().require) settle_on_kernel();
    notify(POLLOUT);
}

[[gnu::hot]] void Stream::schedule_first_look() {
    if (Promoter::may_be_early(policy()))
        promoter_.look_at(Early::first_look(carrier_.is_client()));
}

[[gnu::hot]] void Stream::connecting_to(const base::Address& server) {
    if (!Promoter::may_be_early(policy()) || BOOST_LIKELY(!Early::expects_gain(server))) return;
    const guest::Lock lock(mutex());
    expect_gain(server);
}

void Stream::expect_gain(const base::Address& server) {
    if (details_ || phase_ != Phase::kernel || promoter_.pinned() != Reason::none ||
        status::was_switched_off() || guest::in_vfork_child() || !reactor::takes_new_work() ||
        !make_details()) {
        return;
    }
    promoter_.look_at(details_->early.expect(carrier_, server));
}

[[gnu::hot]] bool Stream::make_details() {
    if (!details_) details_.reset(new (std::nothrow) Details);
    if (details_ && !carrier_.is_client()) carrier_.syn().fetch(fd(), details_->syn);
    return static_cast<bool>(details_);
}

void Stream::review_wait() {
    const guest::Lock lock(mutex());
    const bool due = promoter_.pinned() == Reason::none ? promoter_.due() : awaits_rule();
    if (due && tcp::has_connected(fd())) consider_search();
}

int Stream::review_call(Direction direction, int flags, bool ancillary) {
    if (direction == Direction::send && (flags & MSG_OOB) != 0) {
        leave(Reason::urgent_data);
    } else if (ancillary || (flags & ~(ordinary_flags | MSG_OOB | MSG_ERRQUEUE)) != 0) {
        leave(Reason::socket_option);
    }
    if (!reviews_every_call()) return 0;
    review_wait();
    const bool insists = policy().require && policy().undecided == 0 && !ever_promoted_;
    return insists ? insist_on_lane(direction, flags) : 0;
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
        const Reason reason =
            phase_ == Phase::searching ? details_->lookup->unanswered() : status()->reason.load();
        status::log_warning("a lane to %s is required, but %s",
                            base::Address::peer_of(fd()).text().data(), text_of(reason));
        begin(Occasion::blind_holder, reason);
    }
    return -ECONNREFUSED;
}

[[gnu::hot]] void Stream::consider_search() {
    if (BOOST_UNLIKELY(awaits_rule()) && !closed()) choose_rule();
    if (closed() || !promoter_.due()) return;
    if (BOOST_UNLIKELY(may_be_regained()) && phase_ == Phase::kernel &&
        (guest::in_vfork_child() || !regain())) {
        if (!guest::in_vfork_child() && promoter_.traffic().reaches(tuning::shm_threshold))
            status().publish(fd());
        return promoter_.back_off(policy(), promoter_.pinned());
    }
    if (phase_ == Phase::listening) return promoter_.suspend();
    if (promoter_.pinned() != Reason::none) return stay_pinned();
    if (phase_ != Phase::kernel) return;
    if (guest::in_vfork_child()) return;
    if (!reactor::takes_new_work() && !policy().require) return promoter_.retry_soon();
    if ((status::was_switched_off() && stays_off()) || awaits_turn()) return;
    if (Promoter::may_be_early(policy()) && holding_ == Holding::alone &&
        !(details_ && details_->early.is_over())) {
        const Early::Traffic traffic = promoter_.traffic();
        if (Early::has_nothing_to_do(carrier_.is_client(), traffic))
            return promoter_.look_at(Early::look_after(traffic));
        if (!make_details()) return not_found(Reason::no_memory, true);
        Early::Advice advice = details_->early.look(carrier_, traffic);
        if (advice.search) return start_search();
        if (!advice.spare) return promoter_.look_at(advice.next_look);
        std::unique_ptr<Resume> resume = resume_exactly(std::move(advice.spare), carrier_);
        if (!resume) return not_found(Reason::no_memory, true);
        return found(std::move(resume), details_->early.acknowledged());
    }
    start_search();
}

void Stream::start_search() {
    if (stays_off()) return;
    if (!Promoter::is_eager(policy()) && !guest::descriptor_table_is_ready())
        return promoter_.retry_soon();
    if (!make_details()) return not_found(Reason::no_memory, true);
    const Reason refusal = promoter_.start(*this, carrier_, details_->lookup,
                                           details_->early.advises_search(), details_->lent_since);
    if (refusal != Reason::none) return not_found(refusal, true);
    phase_ = Phase::searching;
    details_->before_search = status()->reason;
    post_notice(Reason::none);
    if (policy().require && !ever_promoted_) {
        // So that a receive can wait for bytes without taking them.
        if (watch_kernel() == 0) set_managed(true);
    } else {
        set_review_every_call(false);
    }
    // In an outage the search lasts for minutes, and the operator needs its cause.
    const Reason before = details_->before_search;
    const bool in_outage =
        before == Reason::lane_failed || (ever_promoted_ && before == Reason::no_rdma_device);
    report(status::Path::kernel, status::Path::kernel, in_outage ? before : Reason::searching);
}

void Stream::not_found(Reason reason, bool tried) {
    if (details_) details_->early.stop();
    const Reason shown = true_reason(reason);
    // The operator's switch is not meant to make calls fail.
    if (reason == Reason::switched_off && policy().require) ever_promoted_ = true;
    const bool was_searching = phase_ == Phase::searching;
    if (was_searching) std::exchange(details_->lookup, {})->cancel();
    phase_ = Phase::kernel;
    // The peer may simply not have made its first call yet.
    const bool insists = was_searching && policy().require && !ever_promoted_ &&
                         promoter_.pinned() == Reason::none &&
                         (reason == Reason::peer_silent || reason == Reason::rdma_refused);
    if (insists && promoter_.start(*this, carrier_, details_->lookup, false,
                                   details_->lent_since) == Reason::none) {
        phase_ = Phase::searching;
        return;
    }
    tried ? plan_next_search(reason) : promoter_.retry_soon();
    if (!policy().require || reason == Reason::switched_off) set_review_every_call(false);
    settle_on_kernel();
    if (tried) post_notice(reason);
    report(status::Path::kernel, status::Path::kernel, shown);
    wake();
}

void Stream::found(std::unique_ptr<Resume> resume, std::uint64_t acknowledged) {
    if (registration_stuck()) promoter_.pin(Reason::epoll_hidden);
    Reason refusal = promoter_.pinned() != Reason::none ? promoter_.pinned() : carrier_.obstacle();
    // A program that inherited it may have passed it on before it closed it.
    if (refusal == Reason::none && holding_ == Holding::lent && custody::has_strayed(fd())) {
        promoter_.pin_for_good(refusal = Reason::exec);
    }
    if (refusal == Reason::none) refusal = share().claim(resume->traits().dies_with_process);
    // After the claim, which has opened the door that the switch knocks on.
    if (refusal == Reason::none && status::was_switched_off()) refusal = Reason::switched_off;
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
        if (refusal == Reason::shut_down) {
            ever_promoted_ = true;
            details_->before_search = refusal;
        }
        return not_found(refusal, true);
    }
    const bool was_held = details_->lookup && details_->lookup->holds_writes();
    details_->lookup = {};
    details_->lent_since = base::never;
    holding_ = Holding::alone;
    note_regained();
    details_->early.stop();
    details_->addresses = Addresses(fd());
    phase_ = Phase::lane;
    ever_promoted_ = true;
    set_review_every_call(false);
    set_managed(true);
    advance();
    if (was_held) notify(POLLOUT);
}

}  // namespace rs::stream
