// What keeps a stream on the kernel, who is told, and when it tries again.
#include "core/base/tuning.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/settings.hpp"
#include "core/status/off_switch.hpp"
#include "core/stream/notice.hpp"
#include "core/stream/socket.hpp"

namespace rs::stream {
namespace {

using status::Reason;

constexpr config::Policy kernel_only{.via_shm = false, .via_rdma = false, .promote_after = {}};

// By the wall clock, on which two hosts agree.
std::uint32_t current_turn() {
    timespec time{};
    base::read_clock.load()(CLOCK_REALTIME, &time);
    return static_cast<std::uint32_t>(base::to_duration(time) / tuning::search_turn);
}

}  // namespace

// Once it is connected, for a rule with port= or peer=.
void Stream::choose_rule() {
    const base::Address peer = base::Address::peer_of(fd());
    const config::Policy* chosen = guest::settings().policy_between(
        policy().undecided, SOCK_STREAM,
        {base::Address::local_of(fd()).port(), peer.port(), peer.as_v6()});
    const Reason refusal = !peer                ? Reason::shut_down
                           : chosen == nullptr  ? Reason::no_rule
                           : chosen->excludes() ? Reason::excluded
                                                : Reason::none;
    set_policy(refusal == Reason::none ? *chosen : kernel_only);
    promoter_.restart(policy());
    set_review_every_call(Promoter::is_eager(policy()));
    schedule_first_look();
    if (refusal == Reason::none) {
        if (carrier_.is_client() && Promoter::may_be_early(policy()) && Early::expects_gain(peer))
            expect_gain(peer);
        return;
    }
    promoter_.pin(refusal);
    promoter_.look_at(tuning::first_request);
    if (peer && status()->reason == Reason::below_threshold) status()->reason = refusal;
}

// Some are pinned in silence, which costs a short connection nothing.
void Stream::stay_pinned() {
    const Reason reason = promoter_.pinned();
    if (phase_ != Phase::kernel || reason == Reason::seccomp || guest::in_vfork_child())
        return promoter_.suspend();
    const tuning::Traffic enough =
        reason == Reason::shut_down ? tuning::shm_threshold : tuning::first_request;
    if (!promoter_.traffic().reaches(enough)) return promoter_.look_at(enough);
    promoter_.suspend();
    post_notice(reason);
    status().publish(fd());
    report(status::Path::kernel, status::Path::kernel, true_reason(reason));
}

bool Stream::stays_off() {
    if (!status::read_off_switch()) return false;
    if (Promoter::is_eager(policy()) || promoter_.traffic().reaches(tuning::shm_threshold)) {
        make_details();
        not_found(Reason::switched_off, true);
    } else {
        promoter_.look_at(tuning::shm_threshold);
    }
    return true;
}

[[gnu::hot]] bool Stream::awaits_turn() {
    if (!details_ || !details_->takes_turns || details_->last_turn != current_turn() ||
        promoter_.traffic().reaches(details_->backed_off)) {
        return false;
    }
    look_for_turn();
    return true;
}

void Stream::look_for_turn() {
    const tuning::Traffic soon = promoter_.traffic() + tuning::shm_threshold;
    promoter_.look_at({std::min(soon.calls, details_->backed_off.calls),
                       std::min(soon.bytes, details_->backed_off.bytes)});
}

void Stream::plan_next_search(Reason reason) {
    promoter_.back_off(policy(), reason);
    if (!details_ || reason == Reason::below_threshold) return;
    const bool unanswered = reason == Reason::peer_silent || reason == Reason::rdma_refused ||
                            reason == Reason::rdma_timeout;
    details_->takes_turns = reason == Reason::switched_off ||
                            peers_reason(reason) == Reason::switched_off ||
                            (details_->takes_turns && unanswered);
    if (!details_->takes_turns) return;
    // Our own switch is cheap to look at.
    details_->last_turn = reason == Reason::switched_off ? 0 : current_turn();
    details_->backed_off = promoter_.next_look();
    look_for_turn();
}

// Every connection ends, which is not why this one had no lane.
Reason Stream::true_reason(Reason reason) {
    const bool searching = phase_ == Phase::searching;
    const Reason earlier = searching ? details_->before_search : status()->reason.load();
    // A peer that has said why it declines does not meet every later search to repeat it.
    if (reason == Reason::rdma_refused && own_reason(earlier) == Reason::peer_declined)
        return earlier;
    if (reason != Reason::shut_down) return reason;
    if (searching && own_reason(details_->lookup->unanswered()) == Reason::peer_declined)
        return details_->lookup->unanswered();
    if (earlier != Reason::below_threshold && earlier != Reason::switched_off) return earlier;
    return searching                    ? details_->lookup->unanswered()
           : status::was_switched_off() ? Reason::switched_off
                                        : reason;
}

void Stream::post_notice(Reason reason) {
    const std::uint8_t code = notice::code_of(reason, policy().via_shm);
    const std::uint8_t posted = details_ ? details_->notice : 0;
    if (code == posted || reason == Reason::seccomp || closed() || guest::in_vfork_child() ||
        !guest::lanes_are_survivable()) {
        return;
    }
    // Another holder may have posted its own.
    notice::post(fd(), code, may_have_other_holders() ? 0xff : code ^ posted);
    if (details_) details_->notice = code;
}

}  // namespace rs::stream
