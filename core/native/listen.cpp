// Listening on the CM and on TCP at once.
//
// A CM listener belongs to one process, and it must be one that accepts. So a process that has not
// served gives the port up when a forked child uses the socket, and each process that serves keeps
// trying for the port until it has it.
#include <algorithm>

#include "core/native/ib_address.hpp"
#include "core/native/names.hpp"
#include "core/native/socket.hpp"
#include "core/os/log.hpp"
#include "core/os/random.hpp"
#include "core/os/sys.hpp"
#include "core/verbs/api.hpp"

namespace rs::native {
namespace {

using namespace std::chrono_literals;

constexpr os::Duration first_retry = 10ms;
constexpr os::Duration slowest_retry = 1s;
constexpr unsigned largest_backlog = 4096;

// As on the kernel, a negative backlog is the largest.
int queue_limit(int backlog) {
    return static_cast<int>(std::min(static_cast<unsigned>(backlog), largest_backlog));
}

}  // namespace

os::Duration jittered(os::Duration delay) {
    return delay + delay * static_cast<int>(os::random_number() % 64) / 64;
}

int Socket::listen(int fd, int backlog) {
    if (domain_ == AF_IB && !bound_) {
        const sockaddr_ib any = ib_from_cm({});
        if (const int error = bind(fd, reinterpret_cast<const sockaddr*>(&any), sizeof any)) {
            return error;
        }
    }
    const os::Lock lock(mutex());
    backlog_ = backlog;
    switch (state_) {
        case State::fresh:
            return start_listening();
        case State::listening:
            resize_listener();
            if (!rdma_only()) sys::call(SYS_listen, fd, backlog);
            return 0;
        case State::kernel:
            return sys::call_int(SYS_listen, fd, backlog);
        default:
            return -EINVAL;
    }
}

int Socket::start_listening() {
    os::Reason reason = obstacle();
    int error = -ENODEV;
    if (reason == os::Reason::none) {
        if (domain_ != AF_IB && !bound_) {
            sockaddr_storage any{};
            any.ss_family = domain_;
            if (const int failure = sys::call_int(SYS_bind, fd(), &any, sizeof any)) return failure;
            bound_ = true;
        }
        if (!listening_) listening_ = std::make_unique<Listening>(*this);
        enter(State::listening);
        error = open_ports();
        if (error == 0 || (error == -EADDRINUSE && listening_->tcp)) return 0;
        stop_listening();
        enter(State::fresh);
        reason = error == -EADDRINUSE ? os::Reason::rdma_port_taken : verbs::reason_for(error);
    }
    if (rdma_only()) {
        os::log_warning("cannot listen over RDMA: %s", os::text_of(reason));
        return error;
    }
    if (const int failure = sys::call_int(SYS_listen, fd(), backlog_)) return failure;
    use_kernel(reason);
    return 0;
}

// Returns the CM's answer. It goes first because on iWARP only one of the two can have the port.
int Socket::open_ports() {
    listening_->attempted = true;
    const int error = listen_on_rdma();
    if (!listening_->tcp && !rdma_only()) listening_->tcp = listen_on_tcp() == 0;
    if (error == 0) {
        listening_->retry_delay = {};
        share().claim(false);
        report(os::Path::kernel, os::Path::kernel, os::Reason::listening);
    } else if (error == -EADDRINUSE) {
        os::Duration& delay = listening_->retry_delay;
        delay = std::clamp(2 * delay, first_retry, slowest_retry);
        listening_->retry.post_after(jittered(delay));
        report(os::Path::kernel, os::Path::kernel, os::Reason::rdma_port_taken);
    } else {
        report(os::Path::kernel, os::Path::kernel, verbs::reason_for(error));
    }
    return error;
}

int Socket::listen_on_rdma() {
    int error = 0;
    if (!acceptor_) {
        const sockaddr_storage address =
            domain_ == AF_IB ? local_ : to_storage(os::Address::local_of(fd()));
        // The kernel's bind has already judged SO_REUSEADDR.
        rc::BindOptions how{.reuse_address = true, .v6_only = {}};
        if (address.ss_family == AF_INET6) {
            int v6_only = 0;
            if (domain_ != AF_IB) sys::get_option(fd(), IPPROTO_IPV6, IPV6_V6ONLY, v6_only);
            how.v6_only = v6_only != 0;
        }
        error = rc::bind(address, how, acceptor_);
        if (error != 0) return error;
    }
    const bool lent = lend_port(fd());
    error = acceptor_->listen(queue_limit(backlog_), options_.sizes(),
                              [self = os::Ref(this), from = acceptor_.get()](auto connection) {
                                  self->enqueue(from, std::move(connection));
                              });
    if (lent) reclaim_port(fd());
    if (error != 0) release_acceptor();
    return error;
}

void Socket::resize_listener() {
    if (acceptor_) acceptor_->listen(queue_limit(backlog_), options_.sizes(), {});
}

int Socket::listen_on_tcp() {
    const int error = sys::call_int(SYS_listen, fd(), backlog_);
    return error != 0 ? error : watch_kernel();
}

void Socket::serve() {
    if (!listening_) listening_ = std::make_unique<Listening>(*this);
    listening_->serving = true;
    if (!listening_->attempted) open_ports();
}

void Socket::review_wait() {
    const os::Lock lock(mutex());
    if (state_ == State::listening) serve();
}

void Socket::retry_listen() {
    const os::Lock lock(mutex());
    if (state_ == State::listening && listening_->attempted && !acceptor_) open_ports();
}

void Socket::evict(os::Reason reason) {
    const os::Lock lock(mutex());
    if (reason != os::Reason::shared_by_fork || !listening_) return;
    if (!listening_->serving) close_rdma_port();
    share().release();
}

void Socket::close_rdma_port() {
    release_acceptor();
    listening_->attempted = false;
    listening_->retry.cancel();
    for (const auto& connection : listening_->queue) connection->abort();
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
