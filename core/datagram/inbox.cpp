#include "core/datagram/inbox.hpp"

namespace rs::datagram {
namespace {

// How many of other sources' datagrams the kernel may give in a row while one here is waiting.
constexpr unsigned longest_streak = 64;

}  // namespace

void Inbox::push(ud::Message& message) {
    messages_.push_back(message);
    ++size_;
    if (message.kernel_before == 0) return;
    ++waiting_;
    message.hold_until = base::now() + longest_hold;
}

Inbox::Turn Inbox::turn(bool kernel_readable) {
    if (pinned_ != Turn::nobody) return pinned_;
    if (!kernel_readable) ahead_of_kernel_.reset();
    if (empty()) return kernel_readable ? Turn::kernel : Turn::nobody;
    if (waits()) {
        if (kernel_readable && kernel_streak_ < longest_streak) return Turn::kernel;
        if (!kernel_readable && base::now() < front().hold_until) return Turn::nobody;
        stop_waiting(front());
    }
    if (!kernel_readable) return Turn::lane;
    if (!ahead_of_kernel_ || kernel_streak_ >= longest_streak) ahead_of_kernel_ = size_;
    return ahead_of_kernel_ == 0U ? Turn::kernel : Turn::lane;
}

ud::Message& Inbox::pop() {
    pinned_ = Turn::nobody;
    kernel_streak_ = 0;
    if (ahead_of_kernel_ && *ahead_of_kernel_ != 0) --*ahead_of_kernel_;
    --size_;
    return *messages_.pop_front();
}

bool Inbox::kernel_read(const base::Address& source) {
    pinned_ = Turn::nobody;
    kernel_streak_ = empty() ? 0 : kernel_streak_ + 1;
    if (waiting_ == 0) return false;
    for (ud::Message& message : messages_) {
        if (message.kernel_before == 0 || message.source != source) continue;
        if (--message.kernel_before == 0) --waiting_;
        kernel_streak_ = 0;
        return true;
    }
    return false;
}

void Inbox::stop_waiting(ud::Message& message) {
    message.kernel_before = 0;
    --waiting_;
}

}  // namespace rs::datagram
