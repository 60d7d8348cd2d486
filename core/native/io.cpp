// Data, readiness and shutdown, by state.
#include <sys/mman.h>

#include "core/base/sys.hpp"
#include "core/native/socket.hpp"

namespace rs::native {
namespace {

constexpr const char* forked = "a process forked from its owner uses it";

}  // namespace

ssize_t Socket::try_send(Cursor& data, const msghdr& /*message*/, int flags, std::size_t done) {
    ssize_t result = -EPIPE;
    if (BOOST_LIKELY(state_ == State::stream)) {
        const std::size_t before = data.remaining();
        result = stream_.send(data, done);
        status()->lane_sent.add(before - data.remaining());
    } else if (state_ == State::dialling) {
        return -EAGAIN;
    } else if (state_ == State::inherited) {
        return refuse(forked);
    } else if (state_ != State::listening) {
        return kernel_io(Direction::send, data, flags, done);
    }
    return result == -EPIPE ? raise_sigpipe(flags) : result;
}

ssize_t Socket::try_receive(Cursor& data, msghdr& /*message*/, int flags, std::size_t done) {
    if (BOOST_UNLIKELY(state_ != State::stream)) {
        if (state_ == State::dialling) return -EAGAIN;
        if (state_ == State::inherited) return refuse(forked);
        if (state_ == State::listening) return -ENOTCONN;
        return kernel_io(Direction::receive, data, flags, done);
    }
    const ssize_t result = stream_.receive(data, flags, done);
    if (result > 0 && (flags & MSG_PEEK) == 0) status()->lane_received.add(result);
    return result;
}

// For a call that began before a fall-back to TCP. Later ones go straight to libc.
ssize_t Socket::kernel_io(Direction direction, Cursor& data, int flags, std::size_t done) {
    kernel_changed();
    if (done != 0 && (kernel_events() & POLLERR) != 0) return 0;
    if (done != 0 && (flags & MSG_PEEK) != 0) return 0;
    const std::span<std::byte> piece = data.piece();
    const ssize_t result =
        sys::call(direction == Direction::send ? SYS_sendto : SYS_recvfrom, fd(), piece.data(),
                  piece.size(), flags | MSG_DONTWAIT | (done != 0 ? MSG_NOSIGNAL : 0));
    if (result > 0) data.advance(result);
    return result == -EAGAIN ? await_kernel() : result;
}

ssize_t Socket::await_kernel() {
    const int error = has_waiters() ? watch_kernel() : 0;
    return error != 0 ? error : -EAGAIN;
}

void Socket::waiters_left() {
    if (state_ != State::listening) unwatch_kernel();
}

int Socket::review_call(Direction direction, int flags, bool /*ancillary*/) {
    const guest::Lock lock(mutex());
    if (state_ == State::fresh && (flags & MSG_FASTOPEN) != 0) {
        if (rdma_only()) return refuse("it uses TCP Fast Open");
        use_kernel(status::Reason::socket_option);
    }
    if (state_ != State::stream && state_ != State::dialling) return 0;
    if (direction == Direction::send) {
        return (flags & MSG_OOB) != 0 ? refuse(status::text_of(status::Reason::urgent_data)) : 0;
    }
    if ((flags & MSG_ERRQUEUE) != 0) return -EAGAIN;
    return (flags & MSG_OOB) != 0 ? -EINVAL : 0;
}

std::uint32_t Socket::ready(std::uint32_t wanted) {
    switch (state_) {
        case State::stream:
            return stream_.ready(options_.low_water());
        case State::listening:
            if (wanted != 0) serve();
            return listener_events();
        case State::dialling:
            return 0;
        case State::inherited:
            return POLLIN | POLLOUT | POLLERR | POLLHUP;
        default:
            kernel_changed();
            return kernel_events();
    }
}

void Socket::arm(std::uint32_t wanted) {
    if (stream_.connection() != nullptr) stream_.connection()->arm(wanted);
}

int Socket::shutdown(int fd, int how) {
    if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR) return -EINVAL;
    const guest::Lock lock(mutex());
    switch (state_) {
        case State::stream:
            return stream_.shutdown(how);
        case State::inherited:
            return refuse(forked);
        case State::dialling:
            cancel_dial();
            stream_.fail(ECONNRESET);
            enter(State::stream);
            notify(POLLIN | POLLOUT);
            return 0;
        case State::listening:
            if (how == SHUT_WR) return 0;
            stop_listening();
            sys::call(SYS_shutdown, fd, how);
            enter(State::fresh);
            return 0;
        default:
            return sys::call_int(SYS_shutdown, fd, how);
    }
}

off_t Socket::iomap(void* buffer, std::size_t length, int protection, off_t offset) {
    const guest::Lock lock(mutex());
    if ((protection & ~PROT_WRITE) != 0 || stream_.connection() == nullptr) return -EINVAL;
    return stream_.connection()->iomap(buffer, length, protection == PROT_WRITE, offset);
}

int Socket::iounmap(void* buffer, std::size_t length) {
    const guest::Lock lock(mutex());
    if (stream_.connection() == nullptr) return -EINVAL;
    return stream_.connection()->iounmap(buffer, length);
}

ssize_t Socket::iowrite(const void* buffer, std::size_t length, off_t offset, int flags) {
    const iovec vector{const_cast<void*>(buffer), length};
    Cursor data(&vector, length);
    std::size_t done = 0;
    bool source_in_use = false;
    const auto place = [&]() -> ssize_t {
        if (state_ == State::dialling) return -EAGAIN;
        if (state_ == State::inherited) return refuse(forked);
        if (state_ != State::stream) return state_ == State::kernel ? -EOPNOTSUPP : -ENOTCONN;
        ssize_t result = 0;
        while (!data.empty() && (result = stream_.place(data, offset + done, done)) > 0) {
            done += result;
            status()->lane_sent.add(result);
            source_in_use = stream_.connection()->source_in_use();
        }
        return std::min<ssize_t>(result, 0);
    };
    const ssize_t error = block(Direction::send, flags, place, &done);
    if (source_in_use) {
        block_until(base::never, [this]() -> ssize_t {
            rc::Connection* connection = stream_.connection();
            if (connection == nullptr) return 0;
            connection->arm(POLLOUT);
            return !connection->poll().reset && connection->source_in_use() ? -EAGAIN : 0;
        });
    }
    // As in rdma-core, the count stops short at an offset that the peer has not mapped.
    return done != 0 || error == -ENXIO ? static_cast<ssize_t>(done) : error;
}

}  // namespace rs::native
