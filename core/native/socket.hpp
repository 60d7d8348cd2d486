// A stream socket whose connection is an RDMA CM connection.
//
// The program's descriptor is a placeholder: a kernel TCP socket that holds its flags, options and
// bound address. It connects only on a fall-back, and listens beside the CM where it can.
#pragma once

#include <memory>
#include <vector>

#include "core/native/options.hpp"
#include "core/native/stream.hpp"
#include "core/rc/acceptor.hpp"
#include "core/rc/dial.hpp"
#include "core/reactor/service.hpp"
#include "core/socket/socket.hpp"

namespace rs::native {

class Socket : public rs::Socket {
public:
    Socket(int fd, int domain, const config::Policy& policy);

    int bind(int fd, const sockaddr* address, socklen_t length) override;
    int listen(int fd, int backlog) override;
    int connect(int fd, const sockaddr* address, socklen_t length) override;
    Accepted accept(int fd, sockaddr* address, socklen_t* length, int flags) override;
    int shutdown(int fd, int how) override;
    int local_name(int fd, sockaddr* address, socklen_t* length) override;
    int peer_name(int fd, sockaddr* address, socklen_t* length) override;
    int get_option(int fd, int level, int name, void* value, socklen_t* length) override;
    int set_option(int fd, int level, int name, const void* value, socklen_t length) override;
    int ioctl(int fd, unsigned long request, void* argument) override;

    int review_call(Direction direction, int flags, bool ancillary) override;
    void review_wait() override;
    std::uint32_t ready(std::uint32_t wanted) override;
    void arm(std::uint32_t wanted) override;
    [[nodiscard]] bool worth_spinning() const override { return state_ == State::stream; }
    [[nodiscard]] bool awaits_bell(std::uint32_t /*wanted*/) const override {
        return state_ == State::stream;
    }
    bool leave(status::Reason reason) override;
    void evict(status::Reason reason) override;
    void process_execing() override;
    void await_return(Occasion occasion) override;
    void exec_failed() override;

    // riomap, riounmap and riowrite. They return -errno on failure.
    off_t iomap(void* buffer, std::size_t length, int protection, off_t offset);
    int iounmap(void* buffer, std::size_t length);
    ssize_t iowrite(const void* buffer, std::size_t length, off_t offset, int flags);

protected:
    ~Socket() override;

    enum class State : std::uint8_t {
        fresh,      // -> dialling, listening, kernel; in fork mode, stream
        dialling,   // -> stream, kernel, inherited
        stream,     // has or had a connection, or failed to get one; -> inherited, fresh
        listening,  // -> kernel, fresh
        kernel,     // the placeholder is the socket
        inherited,  // the connection belongs to the process that forked this one
    };

    ssize_t try_send(Cursor& data, const msghdr& message, int flags, std::size_t done) override;
    ssize_t try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) override;
    void on_close() override;
    void waiters_left() override;
    void forget_parent() override;

    // The rest is called under the lock.
    [[nodiscard]] State state() const { return state_; }
    [[nodiscard]] int domain() const { return domain_; }
    Options& options() { return options_; }
    // Why RDMA is not worth trying, or Reason::none.
    [[nodiscard]] status::Reason obstacle() const;
    // Returns -EAGAIN, having made sure that the placeholder wakes a blocked call.
    ssize_t await_kernel();
    void enter(State state);
    void use_kernel(status::Reason reason);
    void use_connection(std::unique_ptr<rc::Connection> connection);

private:
    struct Queued {
        rc::Acceptor* from;
        std::unique_ptr<rc::Connection> connection;
    };

    // What a socket needs once it has listened.
    struct Listening {
        explicit Listening(Socket& socket) : retry(socket, [&socket] { socket.retry_listen(); }) {}

        std::vector<Queued> queue;
        reactor::Task retry;
        base::Duration retry_delay{};
        bool attempted = false;  // this process holds the CM's port, or is trying to
        bool serving = false;    // this process has accepted, or waited to
        bool tcp = false;        // the placeholder listens too
        bool tcp_first = false;  // whose turn it is
    };

    [[nodiscard]] bool rdma_only() const { return domain_ == AF_IB || policy().require; }
    void abandon_rdma();
    ssize_t kernel_io(Direction direction, Cursor& data, int flags, std::size_t done);
    int refuse(const char* use);
    void release_acceptors();
    int get_tcp_info(int fd, void* value, socklen_t* length);

    // connect.cpp
    int start_connect(const sockaddr* address, socklen_t length);
    int choose_ends(const sockaddr* address, socklen_t length, rc::DialRequest& request);
    void finish_dial(std::unique_ptr<rc::Connection> connection, int error);
    void cancel_dial();
    ssize_t connect_outcome();

    // listen.cpp
    int start_listening();
    int listen_on_rdma();
    int listen_at(base::Ref<rc::Acceptor>& acceptor, const sockaddr_storage& address);
    [[nodiscard]] int queue_limit() const;
    void resize_listener();
    int open_ports(bool first);
    void serve();
    void retry_listen();
    void close_rdma_port();
    void stop_listening();

    // accept.cpp
    void enqueue(rc::Acceptor* from, std::unique_ptr<rc::Connection> connection);
    std::uint32_t listener_events();
    int accept_rdma(int flags, std::unique_ptr<rc::Connection>& connection);
    int accept_tcp(sockaddr* address, socklen_t* length, int flags);

    State state_ = State::fresh;
    int domain_;
    int backlog_ = 0;
    bool bound_ = false;
    bool connect_unreported_ = false;  // the next connect() returns the outcome of the last
    bool lent_port_ = false;           // SO_REUSEADDR is set for the dial's sake
    bool refusal_logged_ = false;
    // During an exec or exit that is to end the stream cleanly.
    struct Departure {
        base::Time last_progress;
        std::size_t least_unsent;
    };
    std::optional<Departure> departure_;
    std::uint32_t dials_ = 0;
    // As the CM knows them. An IP socket has a local one only while connected.
    sockaddr_storage local_{};
    sockaddr_storage peer_{};
    Options options_;
    Stream stream_;
    base::Ref<rc::Dial> dial_;
    base::Ref<rc::Acceptor> acceptor_;
    base::Ref<rc::Acceptor> v4_acceptor_;  // for the IPv4 side of a dual-stack listener
    std::unique_ptr<Listening> listening_;
};

status::Reason reason_for_dial(int error);

// Up to twice `delay`. Processes that try for a port at the same moment are all refused.
base::Duration jittered(base::Duration delay);

// iWARP binds a TCP socket of its own to the placeholder's port, which needs SO_REUSEADDR on both.
// Returns whether it had to be set, and so must be cleared again.
bool lend_port(int fd);
void reclaim_port(int fd);

}  // namespace rs::native
