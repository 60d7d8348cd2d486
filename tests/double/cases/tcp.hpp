// The two ends of the cases with whole TCP sockets.
#pragma once

#include "core/stream/create.hpp"
#include "tests/double/cases/hooks.hpp"
#include "tests/double/cases/rig.hpp"

namespace rs::test_double {

inline constexpr config::Policy eager{.via_shm = false, .via_given = true, .promote_after = 0};

class Tcp {
public:
    explicit Tcp(int fd) : fd_(fd), socket_(stream::create(fd, eager)) { socket_->use(); }
    ~Tcp() { close(); }
    Tcp(const Tcp&) = delete;
    Tcp& operator=(const Tcp&) = delete;

    Socket* operator->() const { return socket_.get(); }
    [[nodiscard]] int fd() const { return fd_; }
    void close() {
        if (!socket_) return;
        std::exchange(socket_, {})->close();
        ::close(fd_);
    }
    // Once both directions could be on the lane, and neither has carried a byte.
    bool is_promoted() {
        socket_->review_wait();
        return info_of(*socket_).reason[0] == 0;
    }
    ssize_t send(std::string text, int flags = 0) {
        return transfer(Direction::send, text, flags | MSG_NOSIGNAL);
    }
    ssize_t receive(std::string& buffer, int flags) {
        return transfer(Direction::receive, buffer, flags);
    }
    // The bytes, or else the result as a number.
    std::string receive() {
        std::string buffer(64, 0);
        const ssize_t size = receive(buffer, 0);
        return size > 0 ? buffer.substr(0, size) : std::to_string(size);
    }
    // As an exec does, but this one fails, and so waits for nothing.
    void send_stop() {
        socket_->process_execing();
        socket_->exec_failed();
    }

    // From here on, the library does not see the sends and receives.
    void go_blind() { blind_ = socket_->leave(status::Reason::stdio); }

private:
    ssize_t transfer(Direction direction, std::string& buffer, int flags) {
        iovec piece{buffer.data(), buffer.size()};
        msghdr message{nullptr, 0, &piece, 1, nullptr, 0, 0};
        return blind_ ? by_kernel(fd_, direction, message, flags)
                      : as_hook(*socket_, direction, message, flags);
    }

    int fd_;
    bool blind_ = false;
    base::Ref<Socket> socket_;
};

inline int bound_to(const char* host) {
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    const base::Address name = address(host);
    REQUIRE(bind(fd, name.get(), name.length()) == 0);
    return fd;
}

struct Promoted {
    Promoted() : client(bound_to(host_a)), server(accept_from(client)) {
        REQUIRE(eventually([&] { return int{client.is_promoted()} + server.is_promoted() == 2; }));
    }
    static int accept_from(const Tcp& end) {
        const int listener = bound_to(host_b);
        REQUIRE(listen(listener, 1) == 0);
        const base::Address name = base::Address::local_of(listener);
        REQUIRE(end->connect(end.fd(), name.get(), name.length()) == 0);
        const int fd = accept(listener, nullptr, nullptr);
        close(listener);
        return fd;
    }

    Tcp client;
    Tcp server;
};

}  // namespace rs::test_double
