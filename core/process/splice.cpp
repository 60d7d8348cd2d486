#include "core/process/splice.hpp"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <memory>

#include "core/process/lifecycle.hpp"
#include "core/process/table.hpp"
#include "core/process/transfer.hpp"

namespace rs::process {
namespace {

using Scratch = std::span<std::byte>;

constexpr ssize_t needs_kernel = -EOPNOTSUPP;

// It waits only if another writer has taken the room that was seen, since the bytes cannot go back.
bool write_all(int pipe, Scratch bytes) {
    while (!bytes.empty()) {
        const long count = sys::call(SYS_write, pipe, bytes.data(), bytes.size());
        if (pollfd room{pipe, POLLOUT, 0}; count == -EAGAIN)
            sys::call(SYS_ppoll, &room, 1, nullptr, nullptr, 0);
        if (count < 0 && count != -EAGAIN && count != -EINTR) return false;
        bytes = bytes.subspan(std::max(count, 0L));
    }
    return true;
}

bool has_unread(Socket& socket, int fd) {
    int count = 0;
    return socket.ioctl(fd, SIOCINQ, &count) == 0 && count != 0;
}

// A pipe's room is known only if it is empty. Otherwise it is a page, if there is any.
ssize_t fill_pipe(Socket& socket, const Splice& call, std::size_t capacity, Scratch scratch) {
    const auto page = static_cast<std::size_t>(getpagesize());
    int held = 0;
    sys::call(SYS_ioctl, call.to, FIONREAD, &held);
    std::size_t room = 0;
    std::size_t done = 0;
    do {
        if (room == 0) {
            const std::uint32_t events = sys::events_now(call.to, POLLOUT);
            if ((events & POLLERR) != 0 && done == 0) return raise_sigpipe(0);
            if (events != POLLOUT) break;
            room = held == 0 && done == 0 ? capacity : page;
        }
        iovec vector{scratch.data(), std::min({room, call.length - done, scratch.size()})};
        msghdr message{nullptr, 0, &vector, 1, nullptr, 0, 0};
        const ssize_t count = socket.receive(message, MSG_DONTWAIT);
        if (count <= 0 && done == 0) return count;
        if (count <= 0) break;
        if (!write_all(call.to, scratch.first(count))) return -EPIPE;
        done += count;
        room -= (count + page - 1) / page * page;
        // The stream's end, or its error, belongs to the next call.
    } while (done < call.length && has_unread(socket, call.from));
    return done != 0 ? static_cast<ssize_t>(done) : -EAGAIN;
}

ssize_t drain_pipe(Socket& socket, const Splice& call, Scratch scratch) {
    // An empty pipe answers before the socket does.
    if (const std::uint32_t events = sys::events_now(call.from, POLLIN); (events & POLLIN) == 0)
        return (events & POLLHUP) != 0 ? 0 : -EAGAIN;
    std::size_t done = 0;
    while (done < call.length) {
        const Scratch piece = scratch.first(std::min(scratch.size(), call.length - done));
        const ssize_t count = socket.send_from_pipe(call.from, piece, done);
        if (count <= 0 && done == 0) return count;
        if (count <= 0) break;
        done += count;
    }
    return static_cast<ssize_t>(done);
}

ssize_t splice_managed(Socket& socket, Direction direction, const Splice& call) {
    const bool sends = direction == Direction::send;
    const int pipe = sends ? call.from : call.to;
    const long capacity = sys::call(SYS_fcntl, pipe, F_GETPIPE_SZ);
    const long pipe_mode = sys::call(SYS_fcntl, pipe, F_GETFL);
    const long socket_mode = sys::call(SYS_fcntl, sends ? call.to : call.from, F_GETFL);
    const unsigned harmless = SPLICE_F_MOVE | SPLICE_F_NONBLOCK | (sends ? 0 : SPLICE_F_MORE);
    const bool is_plain = capacity > 0 && !call.has_offset && call.length <= SSIZE_MAX &&
                          (call.flags & ~harmless) == 0 &&
                          (pipe_mode & (O_ACCMODE | O_DIRECT)) == (sends ? O_RDONLY : O_WRONLY) &&
                          (socket_mode & (O_NONBLOCK | O_APPEND)) == O_NONBLOCK &&
                          ((pipe_mode & O_NONBLOCK) != 0 || (call.flags & SPLICE_F_NONBLOCK) != 0);
    // Bytes in hand cannot go back, so no handler may jump out.
    const guest::Critical critical;
    const std::unique_ptr<std::byte[]> buffer(new (std::nothrow) std::byte[scratch_size]);
    if (!is_plain || !buffer) return needs_kernel;
    const Scratch scratch(buffer.get(), scratch_size);
    return sends ? drain_pipe(socket, call, scratch) : fill_pipe(socket, call, capacity, scratch);
}

ssize_t splice_socket(Socket& socket, Direction direction, const Splice& call, Attempt direct) {
    if (!socket.is_stream() || !socket.has_kernel_path()) return needs_kernel;
    const msghdr unnamed{};
    if (const int refusal = review(socket, direction, unnamed, 0); refusal < 0) return refusal;
    if (ScopedVisit visit{socket, direction}) {
        const ssize_t result = direct();
        visit.end();
        if (result > 0) count(socket, direction, unnamed, 0, result);
        return result;
    }
    pthread_testcancel();
    return call.length == 0 ? 0 : splice_managed(socket, direction, call);
}

}  // namespace

ssize_t splice(const Splice& call, Attempt direct) {
    ssize_t result = needs_kernel;
    if (const base::Ref<Socket> source = find_socket(call.from)) {
        result = splice_socket(*source, Direction::receive, call, direct);
    } else if (const base::Ref<Socket> target = find_socket(call.to)) {
        result = splice_socket(*target, Direction::send, call, direct);
    }
    if (result != needs_kernel) return result;
    // EINVAL is how the kernel says that a descriptor cannot splice, and programs then copy.
    if (!let_go(call.from, status::Reason::splice) || !let_go(call.to, status::Reason::splice))
        return -EINVAL;
    return direct();
}

}  // namespace rs::process
