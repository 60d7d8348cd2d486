// When an auto datagram socket starts to look for UD, and when it stops.
#include "core/datagram/auto_socket.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>

#include <algorithm>

#include "core/base/random.hpp"
#include "core/datagram/options.hpp"
#include "core/guest/settings.hpp"
#include "core/status/off_switch.hpp"

namespace rs::datagram {
namespace {

using status::Reason;

constexpr std::uint32_t default_threshold = 1000;
constexpr std::uint32_t default_peer_threshold = 100;
// After a refusal, the clock is read no more often than this.
constexpr std::uint32_t calls_between_reviews = 16;

}  // namespace

AutoSocket::AutoSocket(int fd, int domain, const config::Policy& policy, Reason bar)
    : DatagramSocket(fd, domain, policy), calls_until_review_(threshold()), bar_(bar) {
    if (bar != Reason::none) status()->reason = bar;
}

std::uint32_t AutoSocket::threshold() const {
    return policy().require ? 0 : policy().promote_after.value_or(default_threshold);
}

std::uint32_t AutoSocket::peer_threshold() const {
    return std::clamp(threshold(), 1U, default_peer_threshold);
}

void AutoSocket::count_traffic(Direction direction, std::size_t /*bytes*/, const sockaddr* peer,
                               socklen_t length) {
    if (!counts_peers_.load(std::memory_order_relaxed)) {
        const std::uint32_t left = calls_until_review_.load(std::memory_order_relaxed);
        if (BOOST_LIKELY(left > 1)) {
            calls_until_review_.store(left - 1, std::memory_order_relaxed);
            return;
        }
    }
    const guest::Lock lock(mutex());
    base::Address address(peer, length);
    if (phase() == Phase::dormant && !closed()) review(address);
    if (phase() != Phase::active) return;
    if (!address) address = connected();
    if (direction == Direction::receive) {
        heard(address, false);
    } else if (Peer* counted = count(address)) {
        count_sent(*counted);
    }
}

void AutoSocket::review(const base::Address& peer) {
    calls_until_review_ = std::max(threshold(), calls_between_reviews);
    const base::Time now = base::now();
    // Under a filter, even publishing the reason could be fatal.
    if (bar_ == Reason::seccomp || !starting_.due(now) || !reactor::takes_new_work()) return;
    const Reason reason = start(peer);
    if (reason == Reason::none) return;
    if (reason != Reason::switched_off) starting_.failed(now);
    // A reason that was set before the socket was busy has not been published yet.
    if (reason == bar_ && !std::exchange(bar_published_, true)) status()->reason = Reason::none;
    report_paths(false, false, reason);
}

Reason AutoSocket::refusal_of(const base::Address& peer, std::uint16_t own_port,
                              bool is_near) const {
    const config::Policy* rule = &policy();
    if (rule->undecided != 0 && peer) {
        rule = guest::settings().policy_between(rule->undecided, SOCK_DGRAM,
                                                {own_port, peer.port(), peer.as_v6()});
    }
    if (rule == nullptr) return Reason::no_rule;
    if (!rule->via_rdma) return rule->via_shm ? Reason::rdma_not_allowed : Reason::excluded;
    return is_near && rule->via_shm ? Reason::same_host : Reason::none;
}

Reason AutoSocket::start(const base::Address& peer) {
    if (bar_ != Reason::none) return bar_;
    if (share().contested()) return Reason::shared_by_fork;
    const base::Address other = peer ? peer : base::Address::peer_of(fd());
    const std::uint16_t port = policy().undecided != 0 ? base::Address::local_of(fd()).port() : 0;
    const Reason refusal = refusal_of(other, port, other.is_loopback());
    if (refusal != Reason::none) return refusal;
    if (status::read_off_switch()) return Reason::switched_off;
    if (other.is_multicast()) return Reason::multicast;
    if (const Reason reason = verbs::availability(); reason != Reason::none) return reason;

    activity_.reset(new (std::nothrow) Activity(base::random_number()));
    if (!activity_ || !activate()) return Reason::no_memory;
    activity_->reason = std::exchange(refusal_, Reason::below_threshold);
    if (schedule() != 0) {
        withdraw(Reason::no_thread);
        activity_.reset();
        return Reason::no_thread;
    }
    counts_peers_ = true;
    return Reason::none;
}

// A resend meets both sockets as they are then, and not as they were when it was first sent.
void AutoSocket::settle_backlogs(Reason reason) {
    {
        const guest::Lock lock(mutex());
        if (phase() == Phase::dormant || ports().size() == 0) return;
        collect();
        withdraw(reason);
    }
    await_withdrawal();
}

int AutoSocket::connect(int fd, const sockaddr* address, socklen_t length) {
    if (managed()) {
        const base::Address peer(address, length);
        if (!peer || peer != base::Address::peer_of(fd)) settle_backlogs(Reason::requested);
    }
    return DatagramSocket::connect(fd, address, length);
}

int AutoSocket::shutdown(int fd, int how) {
    if (managed() && (how == SHUT_WR || how == SHUT_RDWR)) settle_backlogs(Reason::requested);
    return DatagramSocket::shutdown(fd, how);
}

int AutoSocket::set_option(int fd, int level, int name, const void* value, socklen_t length) {
    const bool bars = needs_kernel(level, name, value, length);
    if (managed() && (bars || shrinks_queue(fd, level, name, value, length)))
        settle_backlogs(Reason::socket_option);
    const int result = DatagramSocket::set_option(fd, level, name, value, length);
    if (result == 0 && bars) bar(Reason::socket_option);
    return result;
}

int AutoSocket::ioctl(int fd, unsigned long request, void* argument) {
    const int result = DatagramSocket::ioctl(fd, request, argument);
    if (result == 0 && request == FIOASYNC && *static_cast<int*>(argument) != 0) {
        bar(Reason::socket_option);
    }
    return result;
}

void AutoSocket::status_flags_changed(int flags) {
    DatagramSocket::status_flags_changed(flags);
    if ((flags & O_ASYNC) != 0) bar(Reason::socket_option);
}

void AutoSocket::bar(Reason reason) {
    const guest::Lock lock(mutex());
    if ((bar_ != Reason::none && reason != Reason::seccomp) || closed()) return;
    bar_ = reason;
    withdraw(reason);
    status()->reason = reason;
}

void AutoSocket::evict(Reason reason) {
    // Each return may reorder datagrams, so a second user is not risked twice.
    if (reason == Reason::shared_by_fork) return bar(reason);
    DatagramSocket::evict(reason);
}

bool AutoSocket::leave(Reason reason) {
    bar(reason);
    await_withdrawal();
    return true;
}

void AutoSocket::on_connected() {
    withdraw(Reason::below_threshold);
}

Reason AutoSocket::manage() {
    using namespace std::chrono_literals;
    activity_->managed_until = base::now() + 2s;
    if (const Reason reason = share().claim(false); reason != Reason::none) return reason;
    // After the claim, which has opened the door that the switch knocks on.
    if (status::was_switched_off()) return Reason::switched_off;
    if (const int error = watch_kernel()) return verbs::reason_for(error);
    set_managed(true);
    return registration_stuck() ? Reason::epoll_hidden : Reason::none;
}

void AutoSocket::unmanage() {
    if (has_unread() || keeps_error() || !backlog().empty()) return;
    backlog().close();
    set_managed(false);
    unwatch_kernel();
}

void AutoSocket::on_dormant() {
    if (activity_) {
        for (const base::Ref<ud::Responder>& responder : activity_->responders) responder->close();
        activity_.reset();
        starting_.failed(base::now());
    }
    counts_peers_ = false;
    calls_until_review_ = threshold();
    if (!closed()) unmanage();
}

void AutoSocket::forget_parent() {
    DatagramSocket::forget_parent();
    static_cast<void>(activity_.release());
    counts_peers_ = false;
    calls_until_review_ = threshold();
    starting_ = {};
    bar_published_ = false;
    if (bar_ != Reason::none) status()->reason = bar_;
}

void AutoSocket::meet_owner() {
    await_owner();
    if (BOOST_UNLIKELY(backlog().is_open())) follow_backlog();
}

void AutoSocket::inherit(int backlog) {
    DatagramSocket::inherit(backlog);
    follow_backlog();
}

// Only a managed call can read what an earlier holder has left.
void AutoSocket::follow_backlog() {
    const guest::Lock lock(mutex());
    if (closed() || phase() != Phase::dormant) return;
    backlog().empty() ? unmanage() : set_managed(true);
}

// The program may get the socket by a copy that we never see, and closes the file if it does not.
void AutoSocket::process_spawning() {
    if (!backlog().is_open()) return;
    if (!adopted()) return backlog().bequeath(false);
    const guest::Lock lock(mutex());
    backlog().bequeath(!backlog().empty());
}

}  // namespace rs::datagram
