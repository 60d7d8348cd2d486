#include "core/stream/receiver.hpp"

#include <poll.h>

#include "core/base/sys.hpp"
#include "core/stream/tcp.hpp"

namespace rs::stream {

bool Receiver::grant(Lane& lane, int fd) {
    const std::optional<std::uint64_t> offset = tcp::read_offset(fd);
    if (!offset) return false;
    tcp_offset_ = *offset;
    // A return waits until TCP has taken all that the lane holds, whether or not we read.
    tcp::grow_receive_buffer(fd);
    state_ = State::granted;
    lane.grant();
    return true;
}

void Receiver::stop(Lane& lane) {
    if (state_ == State::returned || std::exchange(stopped_, true)) return;
    lane.stop_receiving();
    if (state_ == State::kernel) state_ = State::returned;
}

void Receiver::note_first_byte(Lane& lane) {
    const iovec vector{&first_byte_, 1};
    Cursor one(&vector, 1);
    first_known_ = lane.read(one, ReadMode::peek, 0) == 1;
}

Receiver::Verdict Receiver::advance(Lane& lane, const PeerState& peer, int fd,
                                    std::uint32_t kernel) {
    if (state_ == State::kernel && (peer.gone || peer.stopped_sending)) state_ = State::returned;
    if (state_ == State::granted) {
        if (!peer.committed) {
            // Whatever the peer may yet put in the lane, it will send again from the start.
            if (stopped_ || peer.gone || peer.stopped_sending) state_ = State::returned;
        } else if (peer.commit_offset < tcp_offset_) {
            // We have read on into such a resend.
            state_ = State::returned;
            if (lane.exact() && !peer.resending && !peer.gone) return Verdict::violation;
        } else {
            tcp_left_ = peer.commit_offset - tcp_offset_;
            state_ = State::lane;
        }
    }
    Verdict verdict = Verdict::fine;
    if (state_ == State::lane) {
        if (tcp_left_ != 0 && (kernel & tcp::ended) != 0 && tcp::unread(fd) < tcp_left_) {
            // The bytes before the lane's were lost. The kernel has an error to say so, or it is a
            // lie.
            state_ = State::returned;
            return (kernel & tcp::dead) != 0 ? Verdict::fine : Verdict::violation;
        }
        verdict =
            lane.exact() ? follow_exact(lane, peer, fd, kernel) : follow_inexact(lane, fd, kernel);
    }
    return state_ == State::resuming ? resume(lane, fd, kernel) : verdict;
}

Receiver::Verdict Receiver::follow_exact(Lane& lane, const PeerState& peer, int fd,
                                         std::uint32_t kernel) {
    const std::uint64_t read_since_stop =
        peer.stopped_sending ? lane.consumed() - peer.resume_offset : 0;
    const bool drained = lane.readable() == 0;
    // The ring stays the source until the resend is here, so that no readable byte is ever
    // withdrawn.
    if (peer.resending && (kernel & POLLIN) != 0 && (tcp_left_ != 0 || tcp::unread(fd) != 0)) {
        duplicates_ = read_since_stop;
        state_ = duplicates_ != 0 ? State::resuming : State::returned;
    } else if (drained && ((peer.stopped_sending && read_since_stop == 0) ||
                           (kernel & tcp::ended) != 0 || (peer.gone && !peer.resending))) {
        // After a FIN or a reset, what TCP holds was all there when the first test was made.
        const bool unannounced = !peer.gone && !peer.stopped_sending && tcp::unread(fd) > tcp_left_;
        state_ = State::returned;
        if (unannounced) return Verdict::violation;
    } else if (!peer.gone && !peer.stopped_sending && (kernel & POLLIN) != 0 &&
               tcp::unread(fd) > tcp_left_) {
        // They may have been announced, and sent, since `peer` was read.
        lane.check_peer();
        const PeerState& latest = lane.poll();
        if (!latest.gone && !latest.stopped_sending) return Verdict::violation;
    }
    return Verdict::fine;
}

Receiver::Verdict Receiver::follow_inexact(Lane& lane, int fd, std::uint32_t kernel) {
    const bool tcp_has_more = (kernel & POLLIN) != 0 && tcp::unread(fd) > tcp_left_;
    if (lane.consumed() == 0 && (stopped_ || tcp_has_more)) {
        state_ = State::returned;
    } else if (tcp_has_more) {
        state_ = State::resuming;
        expects_record_ = true;
    } else if ((kernel & tcp::ended) != 0 && lane.readable() == 0) {
        state_ = State::returned;
        // A FIN always follows a resend. Without one, the lane's last bytes may still be on their
        // way.
        if ((kernel & tcp::dead) == 0 && lane.consumed() != 0) return Verdict::violation;
    }
    return Verdict::fine;
}

bool Receiver::read_record(const Lane& lane, int fd, Verdict& verdict) {
    auto* bytes = reinterpret_cast<std::byte*>(&record_);
    // Asking how much there is first, because a read of nothing would take the socket's error.
    if (tcp::unread(fd) == 0) return false;
    if (record_length_ == 0) {
        if (sys::call(SYS_recvfrom, fd, bytes, 1, MSG_PEEK | MSG_DONTWAIT) != 1) return false;
        if (record_.marker == first_byte_) {
            duplicates_ = lane.consumed();
            return true;
        }
    }
    const long count = sys::call(SYS_recvfrom, fd, bytes + record_length_,
                                 sizeof record_ - record_length_, MSG_DONTWAIT);
    record_length_ += std::max(count, 0L);
    const bool whole = record_length_ == sizeof record_;
    const std::uint64_t from = be64toh(record_.offset);
    if (record_.marker != ~first_byte_ ||
        (whole && (be64toh(record_.token) != lane.token() || from > lane.consumed()))) {
        verdict = Verdict::violation;
        return false;
    }
    if (whole) duplicates_ = lane.consumed() - from;
    if (whole && record_.lane_failed != 0) verdict = Verdict::lane_failed;
    return whole;
}

Receiver::Verdict Receiver::resume(const Lane& lane, int fd, std::uint32_t kernel) {
    Verdict verdict = Verdict::fine;
    if (expects_record_ && read_record(lane, fd, verdict)) expects_record_ = false;
    while (!expects_record_ && duplicates_ != 0 && tcp::unread(fd) != 0) {
        const long count =
            sys::call(SYS_recvfrom, fd, nullptr, duplicates_, MSG_TRUNC | MSG_DONTWAIT);
        if (count <= 0) break;
        duplicates_ -= count;
    }
    const bool done = !expects_record_ && duplicates_ == 0;
    if (done || (kernel & tcp::ended) != 0) state_ = State::returned;
    // A resend is cut short only by a reset.
    return !done && (kernel & tcp::ended) == POLLRDHUP ? Verdict::violation : verdict;
}

bool Receiver::give_up(const Lane& lane, const PeerState& peer) {
    const bool in_lane = std::exchange(state_, State::returned) == State::lane;
    // A peer that is only slow, or stopped, will resend from exactly where we are.
    return in_lane && lane.exact() && !peer.gone && lane.consumed() == peer.resume_offset;
}

}  // namespace rs::stream
