// What to send next.
#include <cstring>

#include "core/rc/protocol.hpp"

namespace rs::rc {
namespace {

constexpr std::size_t largest_message = 1U << 20;
static_assert(largest_message <= Message::max_count);

}  // namespace

bool Protocol::next(Action& action) {
    if (sent_disconnect() || ending_.peer_disconnected) return false;
    if (!queue_.has_room_for_control()) return false;
    action = {};
    if (!choose(action)) return false;
    queue_.add(action, ring_.posted());
    if (action.signalled) signalled_offset_ = ring_.posted();
    return true;
}

// The order is the protocol's: a commit, a checkpoint or a mapping comes before the bytes written
// after it.
bool Protocol::choose(Action& action) {
    if (next_credit(action)) return true;
    const bool has_credit = send_credits_.available() != 0 && queue_.has_room_for_data();
    if (BOOST_UNLIKELY(epochs_.has_requests()) && next_lane_control(action, has_credit))
        return true;
    if (has_credit && (next_report(action) || next_request(action) || next_announcement(action) ||
                       next_data(action))) {
        // rdma-core never returns the credit for an IOMAP, and does not need it.
        if (extended_ || action.message->type() != Type::iomap) send_credits_.charge();
        return true;
    }
    if (next_last(action)) return true;
    action.signalled = std::exchange(probe_due_, false);
    return action.signalled;
}

bool Protocol::next_credit(Action& action) {
    const bool receiving = inbound_.may_publish() && !recalled_at_ && !epochs_.stopped();
    if (std::optional<Slot> slot =
            receiving ? inbound_.publish(peer_.table.length) : std::nullopt) {
        if (swaps_) slot = swapped(*slot);
        action.source = source(1 + publications_++ % (2 * Inbound::max_unfilled), sizeof(Slot));
        std::memcpy(action.source.data, &*slot, sizeof(Slot));
        action.address = peer_.table.address + next_slot_ * sizeof(Slot);
        action.key = peer_.table.key;
        next_slot_ = (next_slot_ + 1) % peer_.table.length;
    } else if (!receive_credits_.due()) {
        return false;
    }
    const std::uint32_t mark = extended_ && action.source.size != 0 ? Message::has_slot : 0;
    action.message = Message(Type::credit, mark | receive_credits_.take_limit());
    return true;
}

bool Protocol::next_report(Action& action) {
    const std::uint64_t unreported = inbound_.consumed() - reported_;
    if (unreported == 0) report_due_ = false;
    if (!report_due_ && unreported < report_every_) return false;
    const std::uint32_t count = std::min<std::uint64_t>(unreported, Message::max_value);
    reported_ += count;
    action.message = Message(Type::consumed, count);
    return true;
}

bool Protocol::next_request(Action& action) {
    if (requests_ == 0) return false;
    const auto control = static_cast<Control>(std::countr_zero(requests_));
    requests_ &= requests_ - 1;
    std::uint64_t operand = control == Control::parting && parting_ ? 1 : 0;
    if (control == Control::report_every) {
        operand =
            std::min<std::size_t>(std::min(ring_.memory().size, limit_) / 4, Message::max_operand);
    }
    action.message = Message(control, operand);
    return true;
}

bool Protocol::next_lane_control(Action& action, bool has_credit) {
    const std::optional<Control> control = epochs_.next(has_credit);
    if (!control) return false;
    if (Epochs::is_charged(*control)) send_credits_.charge();
    std::uint64_t operand = epochs_.operand(*control);
    if (control == Control::stopping || control == Control::stop) {
        operand = inbound_.consumed() - std::exchange(reported_, inbound_.consumed());
        action.signalled = true;
        // An iWARP send completes when the device's own TCP has taken it, which proves nothing.
        if (!setup_.iwarp)
            (control == Control::stop ? stop_done_at_ : warning_done_at_) = queue_.posted() + 1;
    }
    action.message = Message(*control, operand);
    return true;
}

bool Protocol::next_announcement(Action& action) {
    if (announcements_.empty() || queue_.completed() < announcement_done_at_) return false;
    const Announcement announcement = announcements_[announced_++];
    if (announced_ == announcements_.size()) {
        announcements_.clear();
        announced_ = 0;
    }
    const IomapEntry entry = swaps_ ? swapped(announcement.entry) : announcement.entry;
    action.source = source(0, sizeof entry);
    std::memcpy(action.source.data, &entry, sizeof entry);
    action.address =
        peer_.table.address + peer_.table.length * sizeof(Slot) + announcement.index * sizeof entry;
    action.key = peer_.table.key;
    action.message = Message(Type::iomap, announcement.index);
    // They share one source, so each waits for the last.
    action.signalled = true;
    announcement_done_at_ = queue_.posted() + 1;
    return true;
}

bool Protocol::next_data(Action& action) {
    if (sendable() == 0 || targets_.space() == 0 || !announcements_.empty()) return false;
    if (gathering()) return false;
    action.source = ring_.take(std::min<std::size_t>(targets_.current().length, largest_message));
    const auto count = static_cast<std::uint32_t>(action.source.size);
    action.signalled = gathers_ && gatherer_.on_data_posted(count, queue_);
    aim(action, targets_.current());
    targets_.use(count);
    sent_ += count;
    action.message = Message::data(count, extended_ ? receive_credits_.take_some() : 0);
    return true;
}

// A full ring always has a completion on its way that frees most of it.
void Protocol::aim(Action& action, const Slot& target) {
    action.address = target.address;
    action.key = target.key;
    const std::size_t interval = ring_.memory().size / (setup_.soft_device ? 2 : 4);
    if (ring_.posted() - signalled_offset_ >= interval) action.signalled = true;
    if (action.signalled) signalled_offset_ = ring_.posted();
}

bool Protocol::next_last(Action& action) {
    if (sending_ != Sending::shutdown_due && sending_ != Sending::disconnect_due) return false;
    if (sendable() != 0 || requests_ != 0 || epochs_.has_requests()) return false;
    const bool half = sending_ == Sending::shutdown_due;
    action.message = Message(Type::control, half ? Message::shutdown : Message::disconnect);
    action.signalled = true;
    sending_ = half ? Sending::shut_down : Sending::disconnected;
    if (ending_.peer_shut_down) ending_.peer_disconnected = true;
    return true;
}

}  // namespace rs::rc
