#include "core/datagram/inbox.hpp"

#include "core/datagram/words.hpp"

namespace rs::datagram {
namespace {

// Its sender soon forgets them, and another holder could then not have them.
constexpr auto longest_promise = std::chrono::milliseconds(500);

}  // namespace

void Inbox::push(ud::Message& message) {
    messages_.push_back(message);
    ++size_;
    arrived_ = true;
    if (message.kernel_before == 0) return;
    ++waiting_;
    message.hold_until = base::now() + longest_hold;
}

Inbox::Turn Inbox::turn(bool kernel_readable) {
    if (pinned_ != Turn::nobody) return pinned_;
    if (frozen()) return Turn::nobody;
    if (!kernel_readable) ahead_of_kernel_.reset();
    if (empty()) return kernel_readable ? Turn::kernel : Turn::nobody;
    if (waits()) {
        if (kernel_readable && kernel_streak_ < kernel_capacity_) return Turn::kernel;
        if (!kernel_readable && base::now() < front().hold_until) return Turn::nobody;
        stop_waiting(front());
    }
    if (!kernel_readable) return Turn::lane;
    if (!ahead_of_kernel_ || kernel_streak_ >= longest_streak) ahead_of_kernel_ = size_;
    return ahead_of_kernel_ == 0U ? Turn::kernel : Turn::lane;
}

ud::Message& Inbox::pop() {
    if (pinned_ == Turn::lane) pinned_ = Turn::nobody;
    if (waits()) stop_waiting(front());
    kernel_streak_ = 0;
    if (ahead_of_kernel_ && *ahead_of_kernel_ != 0) --*ahead_of_kernel_;
    --size_;
    if (left_over_ != 0) --left_over_;
    read_ = true;
    end_promise();
    return *messages_.pop_front();
}

bool Inbox::kernel_read(const base::Address& source) {
    pinned_ = Turn::nobody;
    read_ = true;
    end_promise();
    kernel_streak_ = empty() ? 0 : kernel_streak_ + 1;
    if (waiting_ == 0) return false;
    for (ud::Message& message : messages_) {
        if (message.kernel_before == 0 || message.source != source) continue;
        if (--message.kernel_before == 0) --waiting_;
        kernel_streak_ = 0;
        end_kernel_turn();
        return true;
    }
    return false;
}

bool Inbox::has_backlog(base::Time now) {
    const bool flows = std::exchange(read_, false) && arrived_;
    arrived_ = false;
    promised_at_ = std::min(promised_at_, now);
    if (std::exchange(left_over_, size_) == 0) return false;
    const bool is_promised = promised_ && now < promised_at_ + longest_promise;
    return (!flows && !is_promised) || (waits() && now > front().hold_until + longest_wait);
}

std::optional<std::uint32_t> Inbox::first_unread(std::uint64_t ticket,
                                                 std::optional<std::uint32_t> sequence) {
    for (const ud::Message& message : messages_) {
        if (sequence && precedes(message.sequence, *sequence)) continue;
        if (message.ticket == ticket && !is_peeked(message)) return message.sequence;
    }
    return {};
}

int Inbox::take(std::uint64_t ticket, std::uint32_t sequence, std::uint32_t count,
                ud::Messages& taken) {
    int awaited = 0;
    for (ud::Message& message : messages_) {
        if (message.ticket != ticket || message.sequence - sequence >= count || is_peeked(message))
            continue;
        awaited += message.kernel_before;
        if (message.kernel_before != 0) stop_waiting(message);
        ud::Messages::remove(message);
        taken.push_back(message);
        --size_;
    }
    left_over_ = 0;
    ahead_of_kernel_.reset();
    return awaited;
}

void Inbox::stop_waiting(ud::Message& message) {
    message.kernel_before = 0;
    --waiting_;
}

}  // namespace rs::datagram
