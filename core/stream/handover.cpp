#include "core/stream/handover.hpp"

#include <algorithm>
#include <utility>

#include "core/base/tuning.hpp"

namespace rs::stream {

using status::Reason;

Handover Handover::inherited(Reason when_gone) {
    Handover handover(when_gone);
    handover.sending_ = Sending::lane;
    return handover;
}

Action Handover::step(const Event& event) {
    return std::visit([this](const auto& which) { return on(which); }, event);
}

bool Handover::hopeless() const {
    return reason_ == Reason::peer_misbehaved || reason_ == Reason::uncounted_bytes;
}

void Handover::want(Plan::Send send, Reason reason) {
    if (send == Plan::Send::end && reason_ == Reason::none) reason_ = reason;
    send_wanted_ = std::max(send_wanted_, send);
}

void Handover::want(Plan::Receive receive, Reason reason) {
    if (receive != Plan::Receive::keep && reason_ == Reason::none) reason_ = reason;
    receive_wanted_ = std::max(receive_wanted_, receive);
}

Action Handover::on(event::KernelSeen kernel) {
    kernel_ = kernel;
    return Action::look_at_peer;
}

Action Handover::on(const PeerState& peer) {
    if (peer.corrupt && !finished()) {
        verdict_ = Verdict::violation;
        return next();
    }
    grants_ = peer.grants;
    attempt_due_ = true;
    if (peer.shortage != Reason::none) {
        want(Plan::Send::end, peer.shortage);
        want(Plan::Receive::end, peer.shortage);
    }
    if (peer.wants_return) want(Plan::Send::end, Reason::peer_returned);
    if (peer.gone) want(Plan::Send::end, when_gone_);
    if (peer.gone && !peer.wants_return && when_gone_ == Reason::lane_failed) lane_failed_ = true;
    if (kernel_.dead) want(Plan::Send::end, Reason::shut_down);
    return receiving_ == Receiving::over ? next() : Action::follow_peer;
}

Action Handover::on(event::Followed followed) {
    receiving_ = followed.stage;
    verdict_ = followed.verdict;
    shut_read_ = shut_read_ || followed.shut_read;
    if (receiving_ == Receiving::paused && followed.tcp_is_empty) reader_moved_ = true;
    if (verdict_ == Verdict::lane_failed) {
        lane_failed_ = true;
        want(Plan::Send::end, Reason::lane_failed);
        want(Plan::Receive::end, Reason::lane_failed);
    }
    if (receiving_ >= Receiving::closing && reason_ == Reason::none)
        reason_ = followed.peer_shut_down ? Reason::shut_down : Reason::peer_returned;
    return next();
}

Action Handover::on(event::Committed committed) {
    using Outcome = event::Committed::Outcome;
    queue_busy_ = committed.outcome == Outcome::queue_busy;
    if (committed.outcome == Outcome::done) {
        drain_back_off_ = {};
        ++commits_;
        sending_ = Sending::lane;
        epoch_start_ = committed.lane_offset;
        stalled_since_.reset();
    } else if (committed.outcome == Outcome::too_late) {
        want(Plan::Send::end, Reason::shut_down);
    } else if (committed.outcome == Outcome::counts_differ) {
        want(Plan::Send::end, Reason::uncounted_bytes);
        want(Plan::Receive::end, Reason::uncounted_bytes);
    }
    return next();
}

Action Handover::on(event::Resent resent) {
    using Outcome = event::Resent::Outcome;
    sending_ = resent.outcome == Outcome::partial ? Sending::resending : Sending::tcp;
    if (resent.outcome == Outcome::out_of_place) verdict_ = Verdict::violation;
    return next();
}

Action Handover::on(event::Occurred occurred) {
    const Plan& plan = plan_for(occurred.occasion);
    want(plan.send, occurred.reason);
    want(plan.receive, occurred.reason);
    shut_write_ = shut_write_ || occurred.occasion == Occasion::shut_write;
    shut_read_ = shut_read_ || occurred.occasion == Occasion::shut_read;
    return Action::look_at_kernel;
}

Action Handover::on(event::Writing /*writing*/) {
    attempt_due_ = true;
    return next();
}

Action Handover::on(event::WroteTcp wrote) {
    const bool had_head_start = ahead_of_grant_ >= tuning::grant_head_start;
    if (grants_ == 0) ahead_of_grant_ += wrote.bytes;
    const bool awaits_grant = !had_head_start && ahead_of_grant_ >= tuning::grant_head_start;
    // To the program, that write has filled the socket.
    if ((std::exchange(queue_busy_, false) || awaits_grant) && sending_ == Sending::tcp &&
        drain_back_off_.allows()) {
        sending_ = Sending::draining;
        stalled_since_.reset();
    }
    commit_back_off_.count_write();
    drain_back_off_.count_write();
    return next();
}

Action Handover::on(event::ReadTcp /*read*/) {
    if (receiving_ == Receiving::paused) reader_moved_ = true;
    return next();
}

Action Handover::on(const event::Ticked& ticked) {
    attempt_due_ = true;
    const bool awaits_grant = sending_ == Sending::draining && grants_ == 0;
    if (!ticked.backlog) {
        stalled_since_.reset();
    } else if (!stalled_since_ || (stalled_since_->taken != ticked.taken && !awaits_grant)) {
        stalled_since_ = ticked;
    } else if (awaits_grant) {
        if (ticked.time - stalled_since_->time >= tuning::longest_hold) sending_ = Sending::tcp;
    } else if (ticked.time - stalled_since_->time >= ticked.patience) {
        if (sending_ == Sending::lane) pause(ticked.taken);
        if (sending_ == Sending::draining) {
            sending_ = Sending::tcp;
            drain_back_off_.failed();
        }
    }
    return next();
}

void Handover::pause(std::uint64_t taken) {
    ++pauses_;
    want(Plan::Send::pause, Reason::none);
    if (taken == epoch_start_) {
        commit_back_off_.failed();
    } else {
        commit_back_off_ = {};
    }
}

void Handover::BackOff::failed() {
    writes_left_ = next_;
    next_ = std::min(std::max(next_, 1U) * tuning::back_off, tuning::longest_back_off);
}

Action Handover::next() {
    switch (const Verdict verdict = std::exchange(verdict_, Verdict::fine)) {
        case Verdict::in_doubt:
        case Verdict::violation:
            reason_ = verdict == Verdict::in_doubt ? Reason::lane_failed : Reason::peer_misbehaved;
            send_wanted_ = Plan::Send::end;
            receiving_ = Receiving::over;
            attempt_due_ = true;
            return Action::reset;
        case Verdict::peer_died:
            return Action::hang_up;
        default:
            break;
    }
    const Action action = next_for_sending();
    return action != Action::none ? action : next_for_receiving();
}

Action Handover::next_for_sending() {
    const bool attempt_due = std::exchange(attempt_due_, false);
    switch (sending_) {
        case Sending::lane:
            return send_wanted_ != Plan::Send::keep ? Action::resend : Action::none;
        case Sending::resending:
            return attempt_due ? Action::resend : Action::none;
        case Sending::done:
            return std::exchange(shut_write_, false) ? Action::shut_write : Action::none;
        case Sending::tcp:
        case Sending::draining:
            break;
    }
    if (send_wanted_ == Plan::Send::end) {
        sending_ = Sending::done;
        return Action::end_sending;
    }
    if (std::exchange(send_wanted_, Plan::Send::keep) == Plan::Send::pause) {
        sending_ = Sending::tcp;
        return Action::none;
    }
    const bool commits =
        attempt_due && may_commit() && commit_back_off_.allows() && !kernel_.senders;
    return commits ? Action::commit : Action::none;
}

Action Handover::next_for_receiving() {
    if (receiving_ == Receiving::over)
        return std::exchange(shut_read_, false) ? Action::shut_read : Action::none;
    if (receive_wanted_ != receive_asked_) {
        receive_asked_ = receive_wanted_;
        return receive_asked_ == Plan::Receive::end ? Action::ask : Action::ask_exactly;
    }
    if (receiving_ != Receiving::paused || receive_wanted_ != Plan::Receive::keep ||
        !reader_moved_ || kernel_.receivers) {
        return Action::none;
    }
    reader_moved_ = false;
    receiving_ = Receiving::open;
    return Action::grant;
}

}  // namespace rs::stream
