// The native socket's states, and what happens to it at close, fork and exec.
#include "core/native/socket.hpp"

#include <fcntl.h>

#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/native/ib_address.hpp"
#include "core/native/names.hpp"
#include "core/rc/flushing.hpp"
#include "core/status/log.hpp"
#include "core/verbs/api.hpp"

namespace rs::native {

bool lend_port(int fd) {
    int set = 0;
    sys::get_option(fd, SOL_SOCKET, SO_REUSEADDR, set);
    return set == 0 && sys::set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1) == 0;
}

void reclaim_port(int fd) {
    sys::set_option(fd, SOL_SOCKET, SO_REUSEADDR, 0);
}

Socket::Socket(int fd, int domain, const config::Policy& policy)
    : rs::Socket(fd, true, policy), domain_(domain) {
    status()->reason = status::Reason::not_connected;
}

Socket::~Socket() {
    if (!used()) abandon_rdma();
}

void Socket::enter(State state) {
    state_ = state;
    // A listener must see a forked child's first wait.
    set_review_every_call(state == State::listening);
    set_managed(state != State::fresh && state != State::kernel);
}

void Socket::use_kernel(status::Reason reason) {
    enter(State::kernel);
    report(status::Path::kernel, status::Path::kernel, reason);
}

void Socket::use_connection(std::unique_ptr<rc::Connection> connection) {
    const status::Path path = connection->path();
    local_ = connection->local_address();
    peer_ = connection->peer_address();
    connection->set_keepalive(options_.probe_interval());
    connection->set_no_delay(options_.no_delay());
    stream_.open(std::move(connection), *this);
    enter(State::stream);
    report(path, path, status::Reason::none);
    status().publish_addresses(to_ip(local_), to_ip(peer_));
    if (status::logs(config::LogLevel::info) && local_.ss_family != AF_IB) {
        status::log_info("descriptor %d is the native connection %s -> %s", fd(),
                         to_ip(local_).text().data(), to_ip(peer_).text().data());
    }
    notify(POLLIN | POLLOUT);
}

status::Reason Socket::obstacle() const {
    return policy().via_rdma ? verbs::availability() : status::Reason::excluded;
}

int Socket::refuse(const char* use) {
    if (!std::exchange(refusal_logged_, true)) {
        status::log_warning("descriptor %d is a native RDMA socket, which cannot work when %s%s",
                            fd(), use, domain_ == AF_IB ? "" : "; handshake=auto can");
    }
    return -EOPNOTSUPP;
}

void Socket::release_acceptors() {
    if (acceptor_) acceptor_->close();
    if (v4_acceptor_) v4_acceptor_->close();
    acceptor_ = v4_acceptor_ = {};
}

int Socket::bind(int fd, const sockaddr* address, socklen_t length) {
    const guest::Lock lock(mutex());
    if (state_ != State::fresh && state_ != State::kernel) return -EINVAL;
    if (domain_ != AF_IB) {
        const int result = sys::call_int(SYS_bind, fd, address, length);
        bound_ = bound_ || result == 0;
        return result;
    }
    sockaddr_storage wanted{};
    if (const int error = ib_to_cm(address, length, End::local, local_ports(), wanted))
        return error;
    if (bound_) return -EINVAL;
    if (obstacle() != status::Reason::none) return -ENODEV;
    int reuse = 0;
    sys::get_option(fd, SOL_SOCKET, SO_REUSEADDR, reuse);
    rc::BindOptions how{.reuse_address = reuse != 0, .v6_only = {}};
    if (wanted.ss_family == AF_INET6) how.v6_only = false;
    if (const int error = rc::bind(wanted, how, acceptor_)) return error;
    local_ = acceptor_->local_address();
    bound_ = true;
    return 0;
}

int Socket::local_name(int fd, sockaddr* address, socklen_t* length) {
    const guest::Lock lock(mutex());
    if (domain_ == AF_IB || local_.ss_family != AF_UNSPEC) {
        return copy_name(local_, domain_, address, length);
    }
    return sys::call_int(SYS_getsockname, fd, address, length);
}

int Socket::peer_name(int fd, sockaddr* address, socklen_t* length) {
    const guest::Lock lock(mutex());
    if (state_ == State::inherited ||
        (state_ == State::stream && stream_.tcp_state() != base::tcp_state::closed)) {
        return copy_name(peer_, domain_, address, length);
    }
    return sys::call_int(SYS_getpeername, fd, address, length);
}

bool Socket::leave(status::Reason reason) {
    adopt();
    const guest::Lock lock(mutex());
    if (state_ == State::kernel) return true;
    // A server that runs a helper goes on serving.
    const bool to_child =
        reason == status::Reason::exec || reason == status::Reason::shared_by_fork;
    if (state_ == State::listening && listening_) {
        if (to_child && listening_->serving) return true;
        // To close the port would drop the connections that wait to be accepted.
        if (reason == status::Reason::seccomp && !listening_->queue.empty()) return true;
    }
    if (!rdma_only() && (state_ == State::fresh || state_ == State::listening)) {
        if (state_ == State::listening) {
            stop_listening();
            sys::call(SYS_listen, fd(), backlog_);
        }
        use_kernel(reason);
        return true;
    }
    refuse(status::text_of(reason));
    return false;
}

// A socket that the next program inherits is not closed, so its stream has no clean end.
void Socket::process_execing() {
    const guest::Lock lock(mutex());
    if (state_ == State::stream && !closed() && stream_.connection() != nullptr &&
        sys::call(SYS_fcntl, fd(), F_GETFD) == FD_CLOEXEC && stream_.unread() == 0 &&
        !options_.resets_on_close()) {
        departure_ = {base::now(), stream_.unsent()};
    }
}

// Neither wait needs the peer's program. A stopped peer's device takes the word without an answer.
void Socket::await_return(Occasion /*occasion*/) {
    using namespace std::chrono_literals;
    const auto await = [this](base::Duration limit, auto waits) {
        for (;; base::nap(200us)) {
            const guest::Lock lock(mutex());
            if (!departure_ || stream_.connection() == nullptr) return false;
            const std::size_t unsent = stream_.unsent();
            if (unsent == 0 && (stream_.broken() || !waits())) return true;
            if (unsent < departure_->least_unsent) departure_ = {base::now(), unsent};
            if (base::now() > departure_->last_progress + limit) return false;
        }
    };
    const auto part = [this] {
        stream_.connection()->set_parting(true);
        departure_ = {base::now(), 0};
        return false;
    };
    if (await(rc::flushing::patience, part))
        await(1s, [this] { return stream_.connection()->parting_unheard(); });
}

void Socket::exec_failed() {
    const guest::Lock lock(mutex());
    if (std::exchange(departure_, std::nullopt) && stream_.connection() != nullptr)
        stream_.connection()->set_parting(false);
}

void Socket::on_close() {
    cancel_dial();
    if (state_ == State::listening) stop_listening();
    release_acceptors();
    stream_.close(options_.resets_on_close());
}

void Socket::abandon_rdma() {
    stream_.abandon();
    stream_ = {};
    dial_.leak();
    acceptor_.leak();
    v4_acceptor_.leak();
    static_cast<void>(listening_.release());
}

void Socket::forget_parent() {
    rs::Socket::forget_parent();
    abandon_rdma();
    refusal_logged_ = false;
    enter(state_ == State::dialling || state_ == State::stream ? State::inherited : state_);
}

}  // namespace rs::native
