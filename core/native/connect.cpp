// Dialling, and falling back to TCP.
#include <fcntl.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>

#include "core/base/sys.hpp"
#include "core/native/create.hpp"
#include "core/native/ib_address.hpp"
#include "core/native/names.hpp"
#include "core/native/socket.hpp"
#include "core/status/log.hpp"
#include "core/verbs/api.hpp"

namespace rs::native {
namespace {

using namespace std::chrono_literals;

// For programs that have asked for RDMA, whose peers may well have no TCP side.
constexpr base::Duration patient_dial = 30s;

// Targets that lately left a dial unanswered, so that only one connection waits for each.
class SilentTargets {
public:
    void add(const base::Address& target) {
        const guest::Lock lock(mutex_);
        entries_[next_++ % entries_.size()] = {target, base::now() + 30s};
    }
    bool contains(const base::Address& target) {
        const guest::Lock lock(mutex_);
        const base::Time now = base::now();
        return std::any_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
            return now < entry.expiry && entry.target == target;
        });
    }

private:
    struct Entry {
        base::Address target;
        base::Time expiry;
    };

    guest::Mutex mutex_;
    std::array<Entry, 32> entries_{};
    std::size_t next_ = 0;
};

constinit guest::PerProcess<SilentTargets> silent_targets;

// Starts a kernel connect without waiting, even on a blocking socket.
int start_tcp(int fd, const sockaddr* address, socklen_t length) {
    const bool blocking = (sys::call(SYS_fcntl, fd, F_GETFL) & O_NONBLOCK) == 0;
    const auto set_nonblocking = [fd](int on) { sys::call(SYS_ioctl, fd, FIONBIO, &on); };
    if (blocking) set_nonblocking(1);
    const int result = sys::call_int(SYS_connect, fd, address, length);
    if (blocking) set_nonblocking(0);
    return result;
}

// The CM would send from any interface, and takes a loopback source for no source. False if it
// cannot leave the host as the kernel would.
bool confine(int fd, rc::DialRequest& request) {
    const base::Address source = to_ip(request.source);
    const base::Address target = to_ip(request.target);
    if (source.is_loopback() && !target.is_loopback()) return false;
    const verbs::Interface interface = verbs::Interface::of(fd);
    if (!target || interface.is_any()) return true;
    if (source && !source.is_any()) return interface.has(source);
    std::vector<base::Address> own;
    interface.addresses(own);
    // The route's own choice goes first, if the interface has it.
    const base::Address usual = verbs::source_address({}, target);
    std::stable_partition(own.begin(), own.end(),
                          [&](const base::Address& one) { return one.same_host(usual); });
    const auto found = std::find_if(own.begin(), own.end(), [&](const base::Address& address) {
        return address.family() == target.family() && address.is_loopback() == target.is_loopback();
    });
    if (found != own.end()) request.source = to_storage(found->with_port(source.port()));
    return found != own.end();
}

// What start_connect returns when the call is the kernel's to answer.
constexpr int ask_kernel = 1;

}  // namespace

status::Reason reason_for_dial(int error) {
    if (error == -ECONNREFUSED) return status::Reason::rdma_refused;
    if (error == -ETIMEDOUT || error == -EHOSTUNREACH) return status::Reason::rdma_timeout;
    return error == -EPROTO ? status::Reason::peer_misbehaved : verbs::reason_for(error);
}

int Socket::connect(int fd, const sockaddr* address, socklen_t length) {
    int started = 0;
    {
        const guest::Lock lock(mutex());
        started = start_connect(address, length);
    }
    if (started == -EINPROGRESS || started == -EALREADY) {
        if (nonblocking()) return started;
        const ssize_t outcome = block(Direction::send, 0, [this] { return connect_outcome(); });
        if (outcome != -EAGAIN) started = static_cast<int>(outcome);
    }
    // After a fall-back, this second call waits for the connection that the first has started.
    return started == ask_kernel ? rs::Socket::connect(fd, address, length) : started;
}

int Socket::start_connect(const sockaddr* address, socklen_t length) {
    switch (state_) {
        case State::fresh:
            break;
        case State::dialling:
            return -EALREADY;
        case State::stream:
            return connect_unreported_ ? static_cast<int>(connect_outcome()) : -EISCONN;
        case State::listening:
        case State::inherited:
            return -EISCONN;
        case State::kernel:
            return ask_kernel;
    }
    rc::DialRequest request;
    if (const int result = choose_ends(address, length, request)) return result;
    request.sizes = options_.sizes();
    request.route = options_.route();
    if (rdma_only() || &policy() == &api_policy()) request.timeout = patient_dial;
    peer_ = request.target;

    status::Reason reason = obstacle();
    int error = -ENODEV;
    if (reason == status::Reason::none && !confine(fd(), request))
        reason = status::Reason::no_rdma_device;
    if (reason == status::Reason::none && !rdma_only() && silent_targets->contains(to_ip(peer_))) {
        reason = status::Reason::rdma_timeout;
    }
    if (reason == status::Reason::none) {
        release_acceptors();
        lent_port_ = bound_ && lend_port(fd());
        auto done = [self = base::Ref(this), dial = ++dials_](auto connection, int failure) {
            const guest::Lock lock(self->mutex());
            if (dial == self->dials_) self->finish_dial(std::move(connection), failure);
        };
        error = rc::dial(std::move(request), done, dial_);
        if (error == 0) {
            connect_unreported_ = true;
            enter(State::dialling);
            return -EINPROGRESS;
        }
        cancel_dial();
        reason = verbs::reason_for(error);
    }
    if (rdma_only()) {
        status::log_warning("cannot connect over RDMA: %s", status::text_of(reason));
        return error;
    }
    use_kernel(reason);
    return ask_kernel;
}

int Socket::choose_ends(const sockaddr* address, socklen_t length, rc::DialRequest& request) {
    if (domain_ == AF_IB) {
        request.source = local_;
        const int error = ib_to_cm(address, length, End::remote, local_ports(), request.target);
        if (error != 0) return error;
    } else {
        const base::Address target =
            address == nullptr ? base::Address() : base::Address(address, length);
        if (!target || address->sa_family != domain_) return ask_kernel;  // which refuses it
        int v6_only = 0;
        if (target.family() != domain_) sys::get_option(fd(), IPPROTO_IPV6, IPV6_V6ONLY, v6_only);
        if (v6_only != 0) return -ENETUNREACH;
        request.target = to_storage(target);
        const base::Address local = bound_ ? base::Address::local_of(fd()) : base::Address();
        // It refuses this too, even from the v4-mapped wildcard.
        if (local.family() == AF_INET && target.family() == AF_INET6) return ask_kernel;
        if (bound_) request.source = to_storage(local);
    }
    const base::Address source = to_ip(request.source);
    if (source && source.is_any() && source.family() != request.target.ss_family) {
        request.source = wildcard(request.target.ss_family, source.port());
    }
    return 0;
}

// Also ends what is left of a dial that has finished.
void Socket::cancel_dial() {
    ++dials_;
    if (dial_) dial_->cancel();
    dial_ = {};
    if (std::exchange(lent_port_, false)) reclaim_port(fd());
}

void Socket::finish_dial(std::unique_ptr<rc::Connection> connection, int error) {
    dial_ = {};
    cancel_dial();
    if (connection) return use_connection(std::move(connection));

    const status::Reason reason = reason_for_dial(error);
    if (!rdma_only()) {
        if (error == -ETIMEDOUT) silent_targets->add(to_ip(peer_));
        sockaddr_in6 target{};
        socklen_t length = sizeof target;
        copy_name(peer_, domain_, reinterpret_cast<sockaddr*>(&target), &length);
        error = start_tcp(fd(), reinterpret_cast<sockaddr*>(&target), length);
        if (error == 0 || error == -EINPROGRESS) {
            use_kernel(reason);
            return wake();
        }
    }
    stream_.fail(-error);
    enter(State::stream);
    report(status::Path::kernel, status::Path::kernel, reason);
    notify(POLLIN | POLLOUT);
}

ssize_t Socket::connect_outcome() {
    if (state_ == State::dialling) return -EAGAIN;
    if (state_ == State::kernel) return ask_kernel;
    connect_unreported_ = false;
    if (stream_.connection() != nullptr) return 0;
    // As on the kernel, the program may try again.
    const int error = stream_.take_error();
    stream_ = {};
    enter(State::fresh);
    return error != 0 ? -error : -ECONNABORTED;
}

}  // namespace rs::native
