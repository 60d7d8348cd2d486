// rdma-core's fork mode (RDMAV_FORK_SAFE): a connection is made over TCP, and moves to RDMA at its
// first read or write, in whichever process makes that.
//
// The server listens on the CM and writes a marker of four zero bytes; the client then dials. Only
// one process can listen on the port at a time, which pairs each dial with its TCP connection.
#pragma once

#include "core/native/socket.hpp"

namespace rs::native {

class ForkModeSocket final : public Socket {
public:
    using Socket::Socket;

    int listen(int fd, int backlog) override;
    int connect(int fd, const sockaddr* address, socklen_t length) override;
    Accepted accept(int fd, sockaddr* address, socklen_t* length, int flags) override;
    int review_call(Direction direction, int flags, bool ancillary) override;

private:
    // What the next read or write must do first, while the state is `fresh`.
    enum class Step : std::uint8_t {
        none,
        offer,        // server: listen, write the marker and accept
        find_marker,  // client
        drop_marker,  // client that has written on TCP: a marker may still come
        busy,         // another thread is waiting for the RDMA connection
    };

    void forget_parent() override;

    // With no lock held.
    int find_marker(Direction direction, int flags);
    void offer();
    int open_port(base::Ref<rc::Acceptor>& acceptor, const base::Address& client);
    void dial();
    void finish(status::Reason reason);

    // Under the lock.
    void begin(Step step);
    ssize_t take_marker(bool& should_dial);
    void arrived(std::unique_ptr<rc::Connection> connection);

    Step step_ = Step::none;
    int dial_error_ = 0;
    std::unique_ptr<rc::Connection> arrival_;
};

}  // namespace rs::native
