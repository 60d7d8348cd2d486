// A stream's side of a splice from a pipe. Bytes cannot be put back there, so it takes only those
// that it has room for.
#include <fcntl.h>

#include "core/base/sys.hpp"
#include "core/stream/socket.hpp"

namespace rs::stream {

ssize_t Stream::send_from_pipe(int pipe, std::span<std::byte> scratch, std::size_t done) {
    iovec vector{scratch.data(), scratch.size()};
    Cursor rest(&vector, 0);
    long count = 0;
    // For a lane that ends under the call. TCP takes what that would have, unless memory is short.
    const auto send_rest = [&]() -> ssize_t {
        ssize_t sent = 1;
        while (sent > 0 && !rest.empty())
            sent = closed() ? 0 : try_send(rest, {}, MSG_NOSIGNAL, carrier_.hung_up() ? 0 : count);
        return sent;
    };
    {
        const guest::Lock lock(mutex());
        if (closed() || corked_) return -EOPNOTSUPP;
        // Sending nothing ends a hold, lets a commit happen, and finds an error.
        if (const ssize_t error = try_send(rest, {}, 0, done); error < 0) return error;
        const std::uint32_t events = ready(POLLOUT);
        if ((events & POLLOUT) == 0 || (done != 0 && (events & tcp::dead) != 0)) return -EAGAIN;

        const bool by_lane =
            phase_ == Phase::lane && session_->handover().sending() == Handover::Sending::lane;
        if (by_lane) vector.iov_len = session_->resume().lane().make_room(scratch.size());
        if (vector.iov_len == 0) return -EAGAIN;
        if (!by_lane && !carrier_.differs()) {
            count = splice_by_tcp(pipe, scratch.size());
            // It was a dead peer's reset, and Linux would take one more write.
            if (count != -ECONNRESET || !carrier_.hung_up()) return count;
        }
        // A read could block, if another reader has emptied the pipe.
        count = sys::call(SYS_vmsplice, pipe, &vector, 1, SPLICE_F_NONBLOCK);
        if (count <= 0) return count == 0 || count == -EAGAIN ? count : -EOPNOTSUPP;
        rest = Cursor(&vector, count);
        if (by_lane) session_->send_on_lane(rest);
        if (send_rest() != -EAGAIN) return count;
    }
    block_until(base::never, send_rest);
    return count;
}

ssize_t Stream::splice_by_tcp(int pipe, std::size_t length) {
    const ssize_t result = carrier_.send_from_pipe(pipe, length);
    if (phase_ != Phase::lane) return after_send_by_kernel(result);
    session_->wrote_tcp(result);
    if (result == -ECONNRESET) advance();
    return result;
}

}  // namespace rs::stream
