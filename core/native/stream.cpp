#include "core/native/stream.hpp"

#include <poll.h>

#include <algorithm>
#include <boost/config.hpp>
#include <cerrno>
#include <utility>

#include "core/base/tcp.hpp"

namespace rs::native {
namespace {

// How much of a write to a closed peer seems to succeed.
constexpr std::size_t last_write_bytes = 65536;

}  // namespace

void Stream::open(std::unique_ptr<rc::Connection> connection, Listener& listener) {
    connection_ = std::move(connection);
    listener_ = &listener;
    connection_->attach(listener);
}

void Stream::fail(int error) {
    broken_ = true;
    error_ = error;
}

void Stream::close(bool reset) {
    if (connection_ && (reset || unread() != 0)) connection_->abort();
    connection_.reset();
    broken_ = true;
}

void Stream::update() {
    if (!connection_) return;
    ending_ = connection_->poll();
    notice_reset();
}

void Stream::notice_reset() {
    if (BOOST_LIKELY(!ending_.reset) || broken_ || ending_.peer_disconnected) return;
    // After the peer's end of stream nothing can be missing, so only a writer need hear of it.
    fail(ending_.peer_shut_down ? EPIPE : ECONNRESET);
}

int Stream::write_error(std::size_t done) {
    update();
    if (BOOST_LIKELY(!broken_ && !write_shut_)) return 0;
    return error_ != 0 && done == 0 ? -take_error() : -EPIPE;
}

ssize_t Stream::send(Cursor& data, std::size_t done) {
    if (BOOST_LIKELY(!broken_ && !write_shut_ && !data.empty())) {
        const std::size_t written = connection_->poll_and_write(data);
        if (BOOST_LIKELY(written != 0)) return static_cast<ssize_t>(written);
    }
    if (const int error = write_error(done)) return done == 0 ? error : 0;
    if (data.empty()) return 0;
    if (BOOST_UNLIKELY(ending_.peer_disconnected)) {
        // TCP takes one write and is then reset. Programs count on that: a farewell to a peer that
        // has just closed must not raise SIGPIPE.
        const std::size_t taken = std::min(data.remaining(), last_write_bytes);
        data.advance(taken);
        fail(EPIPE);
        listener_->notify(POLLIN | POLLOUT);
        return static_cast<ssize_t>(taken);
    }
    const std::size_t written = connection_->write(data);
    return written == 0 ? -EAGAIN : static_cast<ssize_t>(written);
}

ssize_t Stream::place(Cursor& data, std::uint64_t offset, std::size_t done) {
    if (const int error = write_error(done)) return error;
    return ending_.peer_disconnected ? -EPIPE : connection_->iowrite(data, offset);
}

ssize_t Stream::receive(Cursor& data, int flags, std::size_t done) {
    ReadMode mode = (flags & MSG_TRUNC) != 0 ? ReadMode::discard : ReadMode::consume;
    if ((flags & MSG_PEEK) != 0) mode = ReadMode::peek;
    const std::size_t skip = mode == ReadMode::peek ? done : 0;
    if (connection_) {
        if (data.empty() && unread() > skip) return 0;
        const std::size_t count = connection_->poll_and_read(data, mode, skip, ending_);
        notice_reset();
        if (count != 0) return static_cast<ssize_t>(count);
    }
    if (!input_ended()) return -EAGAIN;
    return done != 0 || ending_.peer_shut_down ? 0 : -take_error();
}

int Stream::shutdown(int how) {
    if (tcp_state() == base::tcp_state::closed) return -ENOTCONN;
    read_shut_ = read_shut_ || how != SHUT_WR;
    write_shut_ = write_shut_ || how != SHUT_RD;
    if (write_shut_ && read_shut_) {
        connection_->disconnect();
    } else if (write_shut_) {
        connection_->shut_down();
    }
    listener_->notify(POLLIN | POLLOUT);
    return 0;
}

std::uint32_t Stream::ready(std::size_t low_water) {
    std::uint32_t events = 0;
    // As in Linux, a full buffer counts, since the mark might never be reached.
    if (const std::size_t count = unread();
        count >= low_water || (count != 0 && connection_->is_full()))
        events |= POLLIN | POLLRDNORM;
    if (input_ended()) events |= POLLIN | POLLRDNORM | POLLRDHUP;
    if (broken_ || write_shut_ || ending_.peer_disconnected || connection_->writable()) {
        events |= POLLOUT | POLLWRNORM;
    }
    if (broken_ || (write_shut_ && input_ended())) events |= POLLHUP;
    if (error_ != 0) events |= POLLERR;
    return events;
}

int Stream::take_error() {
    update();
    return std::exchange(error_, 0);
}

int Stream::tcp_state() {
    update();
    if (broken_ || (write_shut_ && ending_.peer_shut_down)) return base::tcp_state::closed;
    if (write_shut_) return base::tcp_state::fin_wait2;
    return ending_.peer_shut_down ? base::tcp_state::close_wait : base::tcp_state::established;
}

std::size_t Stream::unread() {
    update();
    return connection_ ? connection_->readable() : 0;
}

std::size_t Stream::unsent() {
    update();
    return broken_ ? 0 : connection_->backlog();
}

}  // namespace rs::native
