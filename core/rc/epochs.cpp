#include "core/rc/epochs.hpp"

#include <bit>
#include <utility>

namespace rs::rc {

using Resend = RemoteLane::Resend;

bool Epochs::on_message(Message message, Inbound& inbound) {
    switch (message.control()) {
        case Control::grant:
            ++peer_.grants;
            peer_.granted_at = message.operand();
            break;
        case Control::commit_high:
        case Control::commit_middle:
        case Control::commit_low:
            if (incoming_.commits == grants_) return false;
            arriving_offset_ = arriving_offset_ << 24 | message.operand();
            if (message.control() != Control::commit_low) return true;
            on_commit(inbound);
            break;
        case Control::checkpoint:
            if (inbound.consumed() != inbound.received()) return false;
            incoming_.checkpoint = inbound.consumed();
            incoming_.sample_size = 0;
            request(Control::checkpoint_heard);
            return true;
        case Control::checkpoint_heard:
            if (!proposed_) return true;  // it crossed our resend
            checkpoint_ = *std::exchange(proposed_, std::nullopt);
            request(Control::checkpoint_settled);
            return true;
        case Control::checkpoint_settled:
            settled_at_ = incoming_.checkpoint;
            break;
        case Control::resend_coming:
            incoming_.resend = Resend::coming;
            break;
        case Control::resend_plain:
            incoming_.resend = message.operand() != 0 ? Resend::from_stop : Resend::from_checkpoint;
            break;
        case Control::stopping:
            return true;
        case Control::stop:
            peer_stopped_ = true;
            [[fallthrough]];
        case Control::ask:
            peer_.wants_return = true;
            break;
        default:
            return false;
    }
    ++peer_.changes;
    return true;
}

void Epochs::on_commit(Inbound& inbound) {
    if (!stopped_) inbound.resume();
    incoming_ = {.commits = incoming_.commits + 1,
                 .tcp_offset = std::exchange(arriving_offset_, 0),
                 .checkpoint = inbound.consumed()};
    settled_at_ = inbound.consumed();
}

std::optional<Control> Epochs::next(bool has_credit) {
    std::uint32_t due = requests_;
    if (!has_credit) {
        // What is said of a resend must follow its epoch's commit.
        const bool committing = (due & bit(Control::commit_low)) != 0;
        due &= ~(bit(committing ? Control::ask : Control::resend_coming) - 1);
    }
    if (due == 0) return {};
    const auto control = static_cast<Control>(std::countr_zero(due));
    cancel(control);
    return control;
}

std::uint64_t Epochs::operand(Control control) const {
    switch (control) {
        case Control::grant:
            return granted_at_;
        case Control::commit_high:
            return commit_offset_ >> 48;
        case Control::commit_middle:
            return commit_offset_ >> 24;
        case Control::commit_low:
            return commit_offset_;
        case Control::resend_plain:
            return resends_from_stop_ ? 1 : 0;
        default:
            return 0;
    }
}

void Epochs::grant(std::uint64_t received) {
    ++grants_;
    granted_at_ = received;
    request(Control::grant);
}

void Epochs::stop(bool warns) {
    if (std::exchange(stopped_, true)) return;
    holds_stop_ = warns;
    request(warns ? Control::stopping : Control::stop);
}

void Epochs::release_stop() {
    if (std::exchange(holds_stop_, false)) request(Control::stop);
}

void Epochs::take_sample(Inbound& inbound) {
    const iovec vector{incoming_.sample.data(), incoming_.sample.size()};
    Cursor sample(&vector, vector.iov_len);
    incoming_.sample_size = inbound.read(sample, ReadMode::peek, 0);
}

RemoteLane::Incoming Epochs::incoming(const Inbound& inbound) const {
    RemoteLane::Incoming now = incoming_;
    now.grants = grants_;
    now.consumed = inbound.consumed();
    now.settled = now.consumed == settled_at_;
    return now;
}

void Epochs::commit(std::uint64_t tcp_offset, std::uint64_t offset) {
    commit_offset_ = tcp_offset;
    checkpoint_ = offset;
    cancel(Control::resend_coming);
    cancel(Control::resend_plain);
    request(Control::commit_high);
    request(Control::commit_middle);
    request(Control::commit_low);
}

void Epochs::propose_checkpoint(std::uint64_t offset) {
    if (proposed_ || offset == checkpoint_ || (requests_ & bit(Control::checkpoint_settled)) != 0)
        return;
    proposed_ = offset;
    request(Control::checkpoint);
}

void Epochs::announce_resend() {
    proposed_.reset();
    cancel(Control::checkpoint);
    cancel(Control::checkpoint_settled);
    if (!peer_stopped_) request(Control::resend_coming);
}

bool Epochs::decide_resend(std::uint64_t offset) {
    const bool plain = peer_stopped_ || offset == checkpoint_;
    resends_from_stop_ = peer_stopped_;
    if (plain) request(Control::resend_plain);
    return !plain;
}

}  // namespace rs::rc
