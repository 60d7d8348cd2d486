#include "core/native/fork_mode.hpp"

#include <sys/ioctl.h>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/native/ib_address.hpp"
#include "core/native/names.hpp"
#include "core/verbs/api.hpp"

namespace rs::native {
namespace {

using namespace std::chrono_literals;

// A client dials only while the offer is sure to stand until the dial ends. Later, the port may
// belong to another connection's offer.
constexpr base::Duration offer_life = 10s;
constexpr base::Duration latest_dial = 4s;
constexpr base::Duration dial_time = 4s;
static_assert(latest_dial + dial_time < offer_life);
// How long a client's first write waits for the marker, and a server for its turn at the port.
constexpr base::Duration patience = 5s;
constexpr base::Duration port_retry = 5ms;

using Marker = std::uint32_t;

int unread_bytes(int fd) {
    int count = 0;
    sys::call(SYS_ioctl, fd, FIONREAD, &count);
    return count;
}

base::Duration since_last_input(int fd) {
    tcp_info info{};
    sys::get_option(fd, IPPROTO_TCP, TCP_INFO, info);
    return std::chrono::milliseconds(info.tcpi_last_data_recv);
}

}  // namespace

void ForkModeSocket::begin(Step step) {
    step_ = step;
    set_review_every_call(true);
    report(status::Path::kernel, status::Path::kernel, status::Reason::switching);
}

int ForkModeSocket::listen(int fd, int backlog) {
    const int result = sys::call_int(SYS_listen, fd, backlog);
    const guest::Lock lock(mutex());
    if (result == 0) use_kernel(status::Reason::listening);
    return result;
}

int ForkModeSocket::connect(int fd, const sockaddr* address, socklen_t length) {
    {
        const guest::Lock lock(mutex());
        if (state() == State::stream || state() == State::inherited) return -EISCONN;
        if (state() == State::fresh && step_ == Step::none) begin(Step::find_marker);
    }
    return rs::Socket::connect(fd, address, length);  // NOLINT(bugprone-parent-virtual-call)
}

Accepted ForkModeSocket::accept(int fd, sockaddr* address, socklen_t* length, int flags) {
    // NOLINTNEXTLINE(bugprone-parent-virtual-call)
    const int accepted = rs::Socket::accept(fd, address, length, flags).fd;
    if (accepted < 0) return {accepted, {}};
    const auto socket = base::make_ref<ForkModeSocket>(accepted, domain(), policy());
    if (socket) {
        socket->use();
        const guest::Lock listener_lock(mutex());
        const guest::Lock lock(socket->mutex());
        socket->options() = options();
        socket->begin(Step::offer);
    }
    return {accepted, socket};
}

void ForkModeSocket::forget_parent() {
    Socket::forget_parent();
    static_cast<void>(arrival_.release());
    if (state() != State::fresh) return;
    if (step_ == Step::busy) enter(State::inherited);
    set_review_every_call(step_ != Step::none);
}

int ForkModeSocket::review_call(Direction direction, int flags, bool ancillary) {
    Step step = Step::none;
    block_until(base::never, [&]() -> ssize_t {
        if (step_ == Step::busy) return -EAGAIN;
        if (state() == State::fresh) step = step_;
        if (step == Step::offer) step_ = Step::busy;
        return 0;
    });
    if (step == Step::offer) {
        offer();
    } else if (step == Step::find_marker ||
               (step == Step::drop_marker && direction == Direction::receive)) {
        if (const int error = find_marker(direction, flags)) return error;
    }
    return Socket::review_call(direction, flags, ancillary);
}

int ForkModeSocket::find_marker(Direction direction, int flags) {
    if (!base::Address::peer_of(fd())) return 0;  // not connected yet, or no longer
    bool should_dial = false;
    const auto attempt = [&] { return take_marker(should_dial); };
    {
        const guest::Lock lock(mutex());
        if (state() == State::fresh) set_managed(true);  // so that it blocks as the program asked
    }
    if (direction == Direction::receive) {
        const ssize_t result = block(direction, flags, attempt);
        if (result < 0) return static_cast<int>(result);
    } else if (block_until(base::now() + patience, attempt) < 0) {
        const guest::Lock lock(mutex());
        if (step_ == Step::find_marker) step_ = Step::drop_marker;
        if (state() == State::fresh) {
            report(status::Path::kernel, status::Path::kernel, status::Reason::peer_silent);
        }
    }
    if (should_dial) dial();
    return 0;
}

ssize_t ForkModeSocket::take_marker(bool& should_dial) {
    if (step_ == Step::busy) return -EAGAIN;
    if (state() != State::fresh) return 0;
    kernel_changed();
    if ((kernel_events() & (POLLIN | POLLERR | POLLHUP)) == 0) return await_kernel();

    // A server writes the marker in one piece.
    Marker marker = 1;
    const auto read_marker = [&](int flags) {
        return sys::call(SYS_recvfrom, fd(), &marker, sizeof marker, flags | MSG_DONTWAIT);
    };
    const int unread = unread_bytes(fd());
    if (unread < static_cast<int>(sizeof marker) || read_marker(MSG_PEEK) < 0 || marker != 0) {
        use_kernel(status::Reason::plain_peer);
        return 0;
    }
    read_marker(0);
    should_dial = step_ == Step::find_marker && unread == sizeof marker &&
                  since_last_input(fd()) < latest_dial;
    if (should_dial) {
        step_ = Step::busy;
    } else {
        use_kernel(status::Reason::peer_silent);
    }
    return 0;
}

void ForkModeSocket::arrived(std::unique_ptr<rc::Connection> connection) {
    if (step_ != Step::busy || arrival_) return connection->abort();
    arrival_ = std::move(connection);
    wake();
}

void ForkModeSocket::dial() {
    const guest::Critical critical;  // a handler that used the socket would wait for us
    base::Ref<rc::Dial> started;
    {
        const guest::Lock lock(mutex());
        rc::DialRequest request;
        request.target = to_storage(base::Address::peer_of(fd()));
        request.sizes = options().sizes();
        request.timeout = dial_time;
        const auto done = [self = base::Ref(this)](auto connection, int error) {
            const guest::Lock callback_lock(self->mutex());
            if (connection) return self->arrived(std::move(connection));
            self->dial_error_ = error;
            self->wake();
        };
        dial_error_ = rc::dial(std::move(request), done, started);
    }
    block_until(base::never,
                [&]() -> ssize_t { return arrival_ || dial_error_ != 0 ? 0 : -EAGAIN; });
    finish(reason_for_dial(dial_error_));
}

int ForkModeSocket::open_port(base::Ref<rc::Acceptor>& acceptor, const base::Address& client) {
    const guest::Lock lock(mutex());
    const rc::BindOptions how{.reuse_address = true, .v6_only = {}};
    int error = rc::bind(to_storage(base::Address::local_of(fd())), how, acceptor);
    if (error != 0) return error;
    error =
        acceptor->listen(2, options().sizes(), [self = base::Ref(this), client](auto connection) {
            const guest::Lock callback_lock(self->mutex());
            if (!to_ip(connection->peer_address()).same_host(client)) return connection->abort();
            self->arrived(std::move(connection));
        });
    if (error != 0) std::exchange(acceptor, {})->close();
    return error;
}

void ForkModeSocket::offer() {
    const guest::Critical critical;  // as in dial()
    const base::Address client = base::Address::peer_of(fd());
    if (obstacle() != status::Reason::none) return finish(obstacle());
    // On iWARP the TCP listener holds the port for good.
    const base::Time give_up = local_ports().empty() ? base::now() : base::now() + patience;
    base::Ref<rc::Acceptor> acceptor;
    for (;;) {
        // A client that has written is not waiting for a marker.
        if (!client || unread_bytes(fd()) != 0) return finish(status::Reason::plain_peer);
        const int error = open_port(acceptor, client);
        if (error == 0) break;
        if (error != -EADDRINUSE) return finish(verbs::reason_for(error));
        if (base::now() >= give_up) return finish(status::Reason::rdma_port_taken);
        block_until(base::now() + jittered(port_retry), []() -> ssize_t { return -EAGAIN; });
    }

    const Marker marker = 0;
    if (sys::call(SYS_sendto, fd(), &marker, sizeof marker, MSG_DONTWAIT | MSG_NOSIGNAL) > 0) {
        // The end of the TCP stream says nothing: a client closes it as soon as it has switched.
        block_until(base::now() + offer_life, [&]() -> ssize_t {
            return arrival_ || unread_bytes(fd()) != 0 ? 0 : await_kernel();
        });
    }
    {
        const guest::Lock lock(mutex());
        acceptor->close();
    }
    finish(status::Reason::peer_silent);
}

void ForkModeSocket::finish(status::Reason reason) {
    const guest::Lock lock(mutex());
    step_ = Step::none;
    if (closed()) {
        arrival_.reset();
    } else if (arrival_) {
        const sockaddr nowhere{.sa_family = AF_UNSPEC, .sa_data = {}};
        sys::call(SYS_connect, fd(), &nowhere, sizeof nowhere);  // ends the TCP connection
        use_connection(std::move(arrival_));
    } else {
        use_kernel(reason);
    }
    wake();
}

}  // namespace rs::native
