// Listening on the CM and on TCP at once.
//
// A CM listener belongs to one process, and it must be one that accepts. So a process that has not
// served gives the port up when a forked child uses the socket, and each process that serves keeps
// trying for the port until it has it.
#include <algorithm>

#include "core/base/random.hpp"
#include "core/base/sys.hpp"
#include "core/native/ib_address.hpp"
#include "core/native/names.hpp"
#include "core/native/socket.hpp"
#include "core/status/log.hpp"
#include "core/verbs/api.hpp"

namespace rs::native {
namespace {

using namespace std::chrono_literals;

constexpr base::Duration first_retry = 10ms;
constexpr base::Duration slowest_retry = 1s;
constexpr unsigned largest_backlog = 4096;

// Where a refused client cannot fall back, it fails, though the kernel would have let it retry.
constexpr unsigned least_backlog_without_tcp = 128;

}  // namespace

base::Duration jittered(base::Duration delay) {
    return delay + delay * static_cast<int>(base::random_number() % 64) / 64;
}

int Socket::listen(int fd, int backlog) {
    if (domain_ == AF_IB && !bound_) {
        const sockaddr_ib any = ib_from_cm({});
        if (const int error = bind(fd, reinterpret_cast<const sockaddr*>(&any), sizeof any)) {
            return error;
        }
    }
    const guest::Lock lock(mutex());
    backlog_ = backlog;
    switch (state_) {
        case State::fresh:
            return start_listening();
        case State::listening:
            resize_listener();
            if (listening_ && listening_->tcp) sys::call(SYS_listen, fd, backlog);
            return 0;
        case State::kernel:
            return sys::call_int(SYS_listen, fd, backlog);
        default:
            return -EINVAL;
    }
}

int Socket::start_listening() {
    status::Reason reason = obstacle();
    int error = -ENODEV;
    if (reason == status::Reason::none) {
        if (domain_ != AF_IB && !bound_) {
            const sockaddr_storage any = wildcard(domain_, 0);
            if (const int failure = sys::call_int(SYS_bind, fd(), &any, sizeof any)) return failure;
            bound_ = true;
        }
        if (!listening_) listening_ = std::make_unique<Listening>(*this);
        enter(State::listening);
        error = open_ports(true);
        if (error == 0 || (error == -EADDRINUSE && listening_->tcp)) return 0;
        stop_listening();
        enter(State::fresh);
        reason = error == -EADDRINUSE ? status::Reason::rdma_port_taken : verbs::reason_for(error);
    }
    if (rdma_only()) {
        status::log_warning("cannot listen over RDMA: %s", status::text_of(reason));
        return error;
    }
    if (const int failure = sys::call_int(SYS_listen, fd(), backlog_)) return failure;
    use_kernel(reason);
    return 0;
}

// Returns the CM's answer. On iWARP only one of the two can have the port: so the CM is asked
// before the kernel, and the kernel only the `first` time.
int Socket::open_ports(bool first) {
    listening_->attempted = true;
    const int error = listen_on_rdma();
    if (first && !rdma_only()) sys::call(SYS_listen, fd(), backlog_);
    int tcp = 0;
    sys::get_option(fd(), SOL_SOCKET, SO_ACCEPTCONN, tcp);
    listening_->tcp = tcp != 0 && watch_kernel() == 0;
    if (error == 0) {
        resize_listener();
        listening_->retry_delay = {};
        share().claim(false);
        report(status::Path::kernel, status::Path::kernel, status::Reason::listening);
    } else if (error == -EADDRINUSE) {
        base::Duration& delay = listening_->retry_delay;
        delay = std::clamp(2 * delay, first_retry, slowest_retry);
        listening_->retry.post_after(jittered(delay));
        report(status::Path::kernel, status::Path::kernel, status::Reason::rdma_port_taken);
    } else {
        report(status::Path::kernel, status::Path::kernel, verbs::reason_for(error));
    }
    return error;
}

int Socket::listen_on_rdma() {
    const base::Address local = domain_ == AF_IB ? to_ip(local_) : base::Address::local_of(fd());
    int error = listen_at(acceptor_, domain_ == AF_IB ? local_ : to_storage(local));
    // Soft-iWARP refuses IPv4 requests to an IPv6 listener, so each family gets its own.
    int v6_only = 1;
    if (domain_ == AF_INET6 && local.family() == AF_INET6 && local.is_any()) {
        sys::get_option(fd(), IPPROTO_IPV6, IPV6_V6ONLY, v6_only);
    }
    if (error == 0 && v6_only == 0)
        error = listen_at(v4_acceptor_, wildcard(AF_INET, local.port()));
    if (error != 0) release_acceptors();
    return error;
}

int Socket::listen_at(base::Ref<rc::Acceptor>& acceptor, const sockaddr_storage& address) {
    if (!acceptor) {
        // The kernel's bind has already judged SO_REUSEADDR.
        rc::BindOptions how{.reuse_address = true, .v6_only = {}};
        if (domain_ != AF_IB) how.listeners_family = domain_;
        if (address.ss_family == AF_INET6) how.v6_only = domain_ != AF_IB;
        if (const int error = rc::bind(address, how, acceptor)) return error;
    }
    acceptor->tie_to(verbs::Interface::of(fd()));
    const bool lent = lend_port(fd());
    const int error =
        acceptor->listen(queue_limit(), options_.sizes(),
                         [self = base::Ref(this), from = acceptor.get()](auto connection) {
                             self->enqueue(from, std::move(connection));
                         });
    if (lent) reclaim_port(fd());
    return error;
}

int Socket::queue_limit() const {
    // As on the kernel, a negative backlog is the largest.
    const unsigned least = listening_->tcp ? 0 : least_backlog_without_tcp;
    return static_cast<int>(std::clamp(static_cast<unsigned>(backlog_), least, largest_backlog));
}

void Socket::resize_listener() {
    for (rc::Acceptor* acceptor : {acceptor_.get(), v4_acceptor_.get()}) {
        if (acceptor == nullptr) continue;
        acceptor->tie_to(verbs::Interface::of(fd()));
        acceptor->listen(queue_limit(), options_.sizes(), {});
    }
}

void Socket::serve() {
    if (!listening_) listening_ = std::make_unique<Listening>(*this);
    listening_->serving = true;
    if (!listening_->attempted) open_ports(false);
}

void Socket::review_wait() {
    const guest::Lock lock(mutex());
    if (state_ == State::listening) serve();
}

void Socket::retry_listen() {
    const guest::Lock lock(mutex());
    if (state_ == State::listening && listening_->attempted && !acceptor_) open_ports(false);
}

void Socket::evict(status::Reason reason) {
    const guest::Lock lock(mutex());
    if (reason != status::Reason::shared_by_fork || !listening_) return;
    if (!listening_->serving) close_rdma_port();
    share().release();
}

void Socket::close_rdma_port() {
    release_acceptors();
    listening_->attempted = false;
    listening_->retry.cancel();
    for (const Queued& queued : listening_->queue) queued.connection->abort();
    listening_->queue.clear();
}

void Socket::stop_listening() {
    if (!listening_) return;
    close_rdma_port();
    share().release();
    if (std::exchange(listening_->tcp, false)) unwatch_kernel();
    wake();
}

}  // namespace rs::native
