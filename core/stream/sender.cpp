#include "core/stream/sender.hpp"

#include "core/base/sys.hpp"
#include "core/stream/tcp.hpp"

namespace rs::stream {

bool Sender::commit(Lane& lane, int fd) {
    const std::optional<std::uint64_t> offset = tcp::written_offset(fd);
    if (!offset) return false;
    // The peer needs all of these first, and no later write will come to push them out.
    tcp::push(fd);
    if (!lane.exact()) guard(fd);
    lane.commit(*offset);
    state_ = State::lane;
    return true;
}

std::size_t Sender::stop(Lane& lane, int fd, bool lane_failed) {
    if (state_ != State::kernel && state_ != State::lane) return 0;
    if (state_ == State::lane && lane.backlog() != 0) guard(fd);
    const std::uint64_t offset = lane.stop_sending();
    resend_offset_ = state_ == State::lane ? offset : lane.written();
    if (!lane.exact() && resend_offset_ != 0) {
        record_ = Record::make(first_byte_, lane_failed, lane.token(), resend_offset_);
        record_left_ = sizeof record_;
    }
    // After the guard and before the first byte: from here on the peer leaves the ring behind.
    lane.confirm_resend();
    state_ = State::resending;
    return lane.written() - resend_offset_;
}

int Sender::resend(Lane& lane, int fd, bool connection_dead) {
    ssize_t result = 0;
    bool sent = false;
    while (!connection_dead && result >= 0 &&
           (record_left_ != 0 || resend_offset_ < lane.written())) {
        const bool in_record = record_left_ != 0;
        result = tcp::send(fd, in_record ? std::as_bytes(std::span(&record_, 1)).last(record_left_)
                                         : lane.retained(resend_offset_));
        if (result < 0) break;
        sent = true;
        if (in_record) {
            record_left_ -= result;
        } else {
            resend_offset_ += result;
        }
    }
    if (sent) tcp::push(fd);
    if (result == -EAGAIN) return 0;
    finish(fd);
    return result < 0 ? static_cast<int>(-result) : 0;
}

void Sender::guard(int fd) {
    if (saved_linger_) return;
    sys::get_option(fd, SOL_SOCKET, SO_LINGER, saved_linger_.emplace());
    sys::set_option(fd, SOL_SOCKET, SO_LINGER, linger{1, 0});
}

void Sender::finish(int fd) {
    if (saved_linger_) sys::set_option(fd, SOL_SOCKET, SO_LINGER, *saved_linger_);
    saved_linger_.reset();
    state_ = State::returned;
}

}  // namespace rs::stream
