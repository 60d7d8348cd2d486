// What each message from the peer does. Nothing in one is trusted.
#include "core/rc/protocol.hpp"

namespace rs::rc {

bool Protocol::on_message(Message message) {
    if (got_disconnect_) return true;
    switch (message.type()) {
        case Type::data:
            return on_data(message.value());
        case Type::data_and_credits:
            return extended_ && send_credits_.add(message.credits()) && on_data(message.count());
        case Type::consumed:
            return extended_ && receive_credits_.charge() && on_consumed(message.value());
        case Type::credit:
            if (!send_credits_.set_limit(static_cast<std::uint16_t>(message.value()))) return false;
            // The verbs promise a write's bytes only with its own completion.
            if (extended_) return (message.value() & Message::has_slot) == 0 || targets_.take();
            return targets_.collect();
        case Type::iomap:
            return on_iomap(message.value());
        case Type::control:
            if (extended_ && message.control() != Control::standard) {
                return (!Epochs::is_charged(message.control()) || receive_credits_.charge()) &&
                       on_extended_control(message);
            }
            on_standard_control(message.value());
            return true;
        case Type::ignored:
            return true;
        case Type::reserved:
            break;
    }
    return false;
}

void Protocol::on_completed(std::uint64_t id) {
    ring_.complete(queue_.complete(id));
    gatherer_.on_completion(ring_.unsent());
    if (BOOST_UNLIKELY(queue_.completed() >= warning_done_at_)) epochs_.release_stop();
}

bool Protocol::on_data(std::uint32_t count) {
    if (setup_.lane && !epochs_.has_commit()) return false;
    gatherer_.on_answer();
    return receive_credits_.charge() && inbound_.on_data(count);
}

bool Protocol::on_consumed(std::uint32_t count) {
    if (count > sent_ - peer_consumed_) return false;
    peer_consumed_ += count;
    if (setup_.lane) ring_.release_to(peer_consumed_);
    return true;
}

// rdma-core charges itself for these, so we return the credit as for any other message.
bool Protocol::on_iomap(std::uint32_t index) {
    if (index >= setup_.iomap_entries) return false;
    mappings_seen_ = std::max(mappings_seen_, index + 1);
    return receive_credits_.charge();
}

void Protocol::on_standard_control(std::uint32_t value) {
    if (value != Message::shutdown && value != Message::disconnect) return;
    inbound_.end_at(inbound_.received());  // rdma-core can go on sending
    ending_.peer_shut_down = true;
    got_disconnect_ = value == Message::disconnect;
    if (got_disconnect_ || sending_ == Sending::shut_down) ending_.peer_disconnected = true;
}

bool Protocol::on_extended_control(Message message) {
    switch (message.control()) {
        case Control::recall:
            targets_.drop();
            overdraft_end_ = sent_ + overdraft;
            request(Control::recalled);
            return true;
        case Control::recalled:
            if (!recalled_at_) return false;
            inbound_.drop_unfilled();
            if (*recalled_at_ == inbound_.received()) inbound_.set_window(setup_.small_window, 2);
            recalled_at_.reset();
            next_slot_ = 0;
            return true;
        case Control::report_every:
            report_every_ = message.operand();
            return report_every_ != 0;
        case Control::parting:
            peer_is_parting_ = message.operand() != 0;
            if (peer_is_parting_) request(Control::parting_heard);
            return !setup_.lane;
        case Control::parting_heard:
            parting_unheard_ = false;
            return !setup_.lane;
        default:
            return setup_.lane && on_lane_control(message);
    }
}

bool Protocol::on_lane_control(Message message) {
    const bool reports =
        message.control() == Control::stopping || message.control() == Control::stop;
    if (reports && !on_consumed(message.operand())) return false;
    if (!epochs_.on_message(message, inbound_)) return false;
    if (message.control() == Control::commit_low && !epochs_.stopped())
        reported_ = inbound_.consumed();
    return true;
}

}  // namespace rs::rc
