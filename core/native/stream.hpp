// TCP's rules for ending a stream, on top of an rsocket connection.
#pragma once

#include <cstdint>
#include <memory>

#include "core/rc/connection.hpp"

namespace rs::native {

// Used under its socket's lock. Without a connection it acts as a TCP socket that has been reset.
class Stream {
public:
    void open(std::unique_ptr<rc::Connection> connection, Listener& listener);
    // Gives the program `error`, which is positive, once.
    void fail(int error);
    // With `reset`, or with unread bytes, the peer sees a reset.
    void close(bool reset);
    // In a forked child.
    void abandon() { static_cast<void>(connection_.release()); }

    // As Socket::try_send and try_receive, but that -EPIPE raises no signal.
    ssize_t send(Cursor& data, std::size_t done);
    ssize_t receive(Cursor& data, int flags, std::size_t done);
    // As rc::Connection::iowrite, with the errors of send().
    ssize_t place(Cursor& data, std::uint64_t offset, std::size_t done);
    int shutdown(int how);

    std::uint32_t ready(std::size_t low_water);
    // SO_ERROR: the positive error, which it clears.
    int take_error();
    // TCP_ESTABLISHED and so on.
    int tcp_state();
    std::size_t unread();
    std::size_t unsent();

    // Null once closed, and if it never opened.
    [[nodiscard]] rc::Connection* connection() const { return connection_.get(); }
    [[nodiscard]] bool broken() const { return broken_; }

private:
    void update();
    void notice_reset();
    // -errno if nothing more may be written, else 0.
    int write_error(std::size_t done);
    [[nodiscard]] bool input_ended() const {
        return read_shut_ || ending_.peer_shut_down || broken_;
    }

    std::unique_ptr<rc::Connection> connection_;
    Listener* listener_ = nullptr;
    rc::Ending ending_;
    int error_ = 0;
    bool read_shut_ = false;
    bool write_shut_ = false;
    bool broken_ = false;
};

}  // namespace rs::native
