#include "core/process/transfer.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <memory>

#include "core/base/on_jump.hpp"
#include "core/guest/signals.hpp"
#include "core/process/table.hpp"
#include "core/socket/held.hpp"

namespace rs::process {
namespace {

// One call of the program's that we make as several. To the kernel, a signal that came during one
// would still be pending in the next, and so end its wait.
class Pieces {
public:
    explicit Pieces(Socket& socket) : held_(socket) {}

    [[nodiscard]] bool interrupted() const {
        return guest::interrupted() || guest::this_thread.handlers_run != at_start_;
    }
    // For each piece but the first.
    [[nodiscard]] int flags() const { return interrupted() ? MSG_DONTWAIT : 0; }

private:
    Socket::Held held_;
    unsigned at_start_ = guest::this_thread.handlers_run;
};

// The file of a sendfile. The kernel holds on to it, whatever another thread does to its number.
// We cannot, since closing a copy would drop the program's locks, so a long call ends early.
class SentFile {
public:
    SentFile(int fd, bool may_take_long)
        : fd_(fd), identity_(may_take_long ? std::optional(identity()) : std::nullopt) {}

    [[nodiscard]] int fd() const { return fd_; }
    [[nodiscard]] bool is_gone() const { return identity_ && *identity_ != identity(); }

private:
    using Identity = std::pair<dev_t, ino_t>;

    [[nodiscard]] Identity identity() const {
        struct stat status {};
        fstat(fd_, &status);  // libc's, which any seccomp filter must allow the loader
        return {status.st_dev, status.st_ino};
    }

    int fd_;
    std::optional<Identity> identity_;
};

// For the later pieces of a sendfile, which may block and so cannot be sent under the lock. Another
// thread could give the program's number to another connection just before one.
class OwnNumber {
public:
    int of(Socket& socket) {
        const guest::Lock lock(socket.mutex());
        if (!copy_) copy_.duplicate(socket.fd());
        return copy_ ? copy_.get() : socket.fd();
    }
    void end() { copy_.reset(); }

private:
    guest::Fd copy_;
    base::OnJump on_jump_{*this};
};

// Runs a whole batch in the kernel if the socket is unmanaged. Otherwise returns false.
bool batch_in_kernel(Socket& socket, Direction direction, mmsghdr* messages, int flags,
                     Attempt call, int& result) {
    ScopedVisit visit(socket, direction);
    if (!visit) return false;
    const socklen_t room =
        direction == Direction::send ? sizeof(sockaddr_storage) : messages->msg_hdr.msg_namelen;
    result = static_cast<int>(call());
    visit.end();
    for (int i = 0; i < result && (flags & (MSG_PEEK | MSG_ERRQUEUE)) == 0; ++i) {
        count(socket, direction, messages[i].msg_hdr, room, messages[i].msg_len);
    }
    return true;
}

bool only_ends_wait(ssize_t error) {
    return error == -EAGAIN || error == -EINTR || error == Socket::restart;
}

std::size_t length_of(const msghdr& message) {
    std::size_t total = 0;
    for (const iovec& vector : std::span(message.msg_iov, message.msg_iovlen))
        total += vector.iov_len;
    return total;
}

ssize_t copy_file(Socket& socket, const Pieces& pieces, const SentFile& file, off_t& position,
                  std::size_t length, int flags) {
    constexpr std::size_t small = 256;  // the caller's stack may be short
    std::byte on_stack[small];
    const std::unique_ptr<std::byte[]> on_heap(
        length > small ? new (std::nothrow) std::byte[scratch_size] : nullptr);
    const std::span<std::byte> buffer(on_heap ? on_heap.get() : on_stack,
                                      on_heap ? scratch_size : small);

    std::size_t done = 0;
    ssize_t result = 0;
    while (done < length && (done == 0 || !(pieces.interrupted() || file.is_gone()))) {
        const std::size_t cached = socket.send_cached(
            {file.fd(), position, std::min(length - done, tuning::file_piece), buffer});
        position += static_cast<off_t>(cached);
        done += cached;
        if (cached != 0) continue;
        const std::size_t wanted = std::min(length - done, buffer.size());
        const ssize_t got = result =
            sys::call(SYS_pread64, file.fd(), buffer.data(), wanted, position);
        if (got <= 0) break;
        iovec vector{buffer.data(), static_cast<std::size_t>(got)};
        result = socket.send({nullptr, 0, &vector, 1, nullptr, 0, 0},
                             done != 0 ? MSG_NOSIGNAL | pieces.flags() : flags);
        if (result <= 0) break;
        done += result;
        position += result;
        if (result < got) break;
    }
    if (done != 0) return static_cast<ssize_t>(done);
    return result == -EISDIR ? -EINVAL : result;
}

}  // namespace

int send_many(Socket& socket, int fd, mmsghdr* messages, unsigned count, int flags) {
    for (const mmsghdr& message : std::span(messages, count)) {
        if (const int refusal = review(socket, Direction::send, message.msg_hdr, flags);
            refusal < 0) {
            return refusal;
        }
    }
    int sent = 0;
    const auto direct = [&] { return sys::cancellable(SYS_sendmmsg, fd, messages, count, flags); };
    if (batch_in_kernel(socket, Direction::send, messages, flags, direct, sent)) return sent;

    const guest::WholeCall call;
    for (const Pieces pieces(socket); mmsghdr & message : std::span(messages, count)) {
        const ssize_t result = socket.send(message.msg_hdr, flags);
        if (result < 0) return sent != 0 ? sent : static_cast<int>(result);
        message.msg_len = result;
        ++sent;
        flags |= pieces.flags();
        if (message.msg_len < length_of(message.msg_hdr)) break;
    }
    return sent;
}

int receive_many(Socket& socket, int fd, mmsghdr* messages, unsigned count, int flags,
                 timespec* timeout) {
    if (const int refusal = review(socket, Direction::receive, messages->msg_hdr, flags);
        refusal < 0) {
        return refusal;
    }
    int received = 0;
    const auto direct = [&] {
        return sys::cancellable(SYS_recvmmsg, fd, messages, count, flags, timeout);
    };
    if (batch_in_kernel(socket, Direction::receive, messages, flags, direct, received))
        return received;

    if (timeout != nullptr && !base::is_valid(*timeout)) return -EINVAL;
    const base::Time deadline =
        timeout == nullptr ? base::never : base::now() + base::to_duration(*timeout);
    const guest::WholeCall call;
    for (const Pieces pieces(socket); mmsghdr & message : std::span(messages, count)) {
        const ssize_t result = socket.receive(message.msg_hdr, flags & ~MSG_WAITFORONE);
        if (result < 0 && received != 0 && !only_ends_wait(result)) {
            const guest::Lock lock(socket.mutex());
            socket.keep_error(result);
        }
        if (result < 0) return received != 0 ? received : static_cast<int>(result);
        message.msg_len = result;
        ++received;
        flags |= (flags & MSG_WAITFORONE) != 0 ? MSG_DONTWAIT : pieces.flags();
        // As in the kernel, the time-out is looked at only after a message.
        if (timeout == nullptr) continue;
        *timeout = base::time_left(deadline);
        if (timeout->tv_sec == 0 && timeout->tv_nsec == 0) break;
    }
    return received;
}

namespace {

ssize_t send_file_managed(Socket& socket, const Pieces& pieces, const SentFile& file, off_t* offset,
                          std::size_t length, int flags) {
    off_t position = offset != nullptr ? *offset : sys::call(SYS_lseek, file.fd(), 0, SEEK_CUR);
    if (position < 0) return position == -EBADF && offset == nullptr ? -EBADF : -EINVAL;
    ssize_t result = 0;
    {
        const guest::WholeCall call;
        const guest::NoCancellationPoint as_in_libc;
        result = copy_file(socket, pieces, file, position, length, flags);
        if (offset != nullptr) {
            *offset = position;
        } else if (result > 0 && !file.is_gone()) {
            sys::call(SYS_lseek, file.fd(), position, SEEK_SET);
        }
    }
    // O_DIRECT, say. The kernel has its own ways, and its own errors.
    return result == -EINVAL && socket.leave(status::Reason::splice)
               ? sys::call(SYS_sendfile, socket.fd(), file.fd(), offset, length)
               : result;
}

}  // namespace

ssize_t send_file(Socket& socket, int fd, int file, off_t* offset, std::size_t length) {
    const msghdr unnamed{};
    if (const int refusal = review(socket, Direction::send, unnamed, 0); refusal < 0)
        return refusal;
    length = std::min<std::size_t>(length, INT_MAX & ~4095);
    const Pieces pieces(socket);
    const SentFile sent(file, length > scratch_size && !socket.nonblocking());
    OwnNumber own;
    for (std::size_t done = 0;;) {
        // Another thread may have closed that number, and made another connection.
        if (descriptions.get(fd) != &socket) fd = socket.fd();
        std::size_t wanted = length - done;
        ssize_t result = 0;
        if (ScopedVisit visit{socket, Direction::send}) {
            if (wanted > 2 * tuning::tcp_piece && socket.takes_long_call(wanted))
                wanted = tuning::tcp_piece;
            if (done != 0 && !socket.nonblocking()) fd = own.of(socket);
            result = sys::call(SYS_sendfile, fd, file, offset, wanted);
            visit.end();
            if (result > 0) count(socket, Direction::send, unnamed, 0, result);
        } else {
            result = send_file_managed(socket, pieces, sent, offset, wanted,
                                       done != 0 ? MSG_NOSIGNAL : 0);
        }
        if (result < 0) return done != 0 ? static_cast<ssize_t>(done) : result;
        done += result;
        if (static_cast<std::size_t>(result) < wanted || done == length || pieces.interrupted() ||
            sent.is_gone()) {
            return static_cast<ssize_t>(done);
        }
    }
}

}  // namespace rs::process
