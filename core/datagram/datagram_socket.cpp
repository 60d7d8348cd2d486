// A datagram socket's names, options and phases.
#include "core/datagram/datagram_socket.hpp"

#include <rdma/rsocket.h>

#include <algorithm>

#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/guest/settings.hpp"
#include "core/status/log.hpp"

namespace rs::datagram {
namespace {

using namespace std::chrono_literals;

// Datagrams that peers sent before they heard of a withdrawal arrive within this time.
constexpr auto grace = 20ms;

constexpr std::uint32_t fewest_buffers = 16;
// What the kernel charges to SO_RCVBUF for a small datagram, at the least. With a receive buffer
// for each, we hold as many datagrams as it would.
constexpr std::uint32_t receive_charge = 768;
constexpr std::uint32_t send_charge = 2048;

std::uint32_t buffer_size(int fd, int name) {
    int size = 0;
    sys::get_option(fd, SOL_SOCKET, name, size);
    return static_cast<std::uint32_t>(size);
}

}  // namespace

DatagramSocket::DatagramSocket(int fd, int domain, const config::Policy& policy)
    : Socket(fd, false, policy), domain_(domain) {
    const config::Tunables& tunables = guest::settings().tunables;
    const bool native = policy.is_native();
    most_ = {tunables.sq_size, native ? tunables.rq_size : ud::Depths::most, tunables.inline_size};
}

void DatagramSocket::read_names() {
    bound_ = base::Address::local_of(fd());
    connected_ = base::Address::peer_of(fd());
}

int DatagramSocket::bind(int fd, const sockaddr* address, socklen_t length) {
    const int result = Socket::bind(fd, address, length);
    const guest::Lock lock(mutex());
    if (managed() && !closed()) read_names();
    return result;
}

int DatagramSocket::connect(int fd, const sockaddr* address, socklen_t length) {
    const guest::Lock lock(mutex());
    collect();  // what has come already stays, whoever sent it
    const int result = sys::call_int(SYS_connect, fd, address, length);
    if (closed() || (!managed() && phase_ == Phase::dormant)) return result;
    const base::Address was_bound = bound_;
    const base::Address was_connected = connected_;
    read_names();
    kernel_changed();
    if (bound_ != was_bound || connected_ != was_connected) on_connected();
    return result;
}

int DatagramSocket::shutdown(int fd, int how) {
    const int result = Socket::shutdown(fd, how);
    // The kernel shuts an unconnected socket down too, and then reports ENOTCONN.
    if (result != 0 && result != -ENOTCONN) return result;
    const guest::Lock lock(mutex());
    send_shut_ = send_shut_ || how != SHUT_RD;
    kernel_changed();
    return result;
}

std::uint32_t* DatagramSocket::rdma_option(int name) {
    if (!policy().is_native()) return nullptr;
    if (name == RDMA_SQSIZE) return &most_.send;
    if (name == RDMA_RQSIZE) return &most_.receive;
    return name == RDMA_INLINE ? &most_.inline_bytes : nullptr;
}

int DatagramSocket::get_option(int fd, int level, int name, void* value, socklen_t* length) {
    const std::uint32_t* option = level == SOL_RDMA ? rdma_option(name) : nullptr;
    if (option == nullptr) {
        const int result = Socket::get_option(fd, level, name, value, length);
        if (result != 0 || level != SOL_SOCKET || name != SO_ERROR) return result;
        const guest::Lock lock(mutex());
        if (const int error = -take_error()) std::memcpy(value, &error, *length);
        return 0;
    }
    if (value == nullptr || length == nullptr) return -EFAULT;
    if (*length < sizeof *option) return -EINVAL;
    const guest::Lock lock(mutex());
    *length = sizeof *option;
    std::memcpy(value, option, sizeof *option);
    return 0;
}

int DatagramSocket::set_option(int fd, int level, int name, const void* value, socklen_t length) {
    std::uint32_t* option = level == SOL_RDMA ? rdma_option(name) : nullptr;
    if (option == nullptr) {
        const int result = Socket::set_option(fd, level, name, value, length);
        if (result == 0 && level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_RCVBUFFORCE)) {
            const guest::Lock lock(mutex());
            receive_size_given_ = true;
            note_kernel_capacity();
        }
        return result;
    }
    if (value == nullptr) return -EFAULT;
    if (length < sizeof *option || base::Address::local_of(fd).port() != 0) return -EINVAL;
    const guest::Lock lock(mutex());
    std::memcpy(option, value, sizeof *option);
    *option = std::min<std::uint32_t>(*option, 0xfffe);
    return 0;
}

base::Address DatagramSocket::destination(const msghdr& message) const {
    const auto* name = static_cast<const sockaddr*>(message.msg_name);
    if (name == nullptr) return connected_;
    const base::Address address(name, message.msg_namelen);
    return address && (domain_ == AF_INET6 || name->sa_family == AF_INET) ? address
                                                                          : base::Address();
}

bool DatagramSocket::suits_ud(const msghdr& message, int flags) {
    constexpr int harmless = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_CONFIRM | MSG_EOR | MSG_WAITALL;
    return (flags & ~harmless) == 0 && message.msg_controllen == 0 && !send_shut_ &&
           (kernel_events() & POLLERR) == 0;
}

void DatagramSocket::note_kernel_capacity() {
    if (lanes_) inbox().set_kernel_capacity(buffer_size(fd(), SO_RCVBUF) / receive_charge + 1);
}

// The nth address gets an nth of the socket's buffers.
ud::Depths DatagramSocket::next_depths() {
    const config::Tunables& tunables = guest::settings().tunables;
    std::uint32_t receive_bytes = buffer_size(fd(), SO_RCVBUF);
    if (!receive_size_given_) receive_bytes = tunables.receive_bytes.value_or(receive_bytes);
    const std::uint32_t send_bytes = tunables.send_bytes.value_or(buffer_size(fd(), SO_SNDBUF));
    const auto share = [this](std::uint32_t buffers, std::uint32_t most) {
        const auto ways = static_cast<std::uint32_t>(ports().size() + 1);
        return std::max(std::min({buffers, most, ud::Depths::most}) / ways, fewest_buffers);
    };
    return {share(send_bytes / send_charge, most_.send),
            share(receive_bytes / receive_charge, most_.receive), most_.inline_bytes};
}

int DatagramSocket::open_port(const base::Address& local, ud::Depths depths,
                              base::Ref<ud::QueuePair>& port) {
    port = base::make_ref<ud::QueuePair>(*this, local);
    if (!port) return -ENOMEM;
    int error = -ENOMEM;
    try {
        error = port->open(depths);
    } catch (const std::bad_alloc&) {
        status::log_debug("memory is short: no datagram queue pair for %s", local.text().data());
    }
    if (error != 0) std::exchange(port, {})->close();
    return error;
}

void DatagramSocket::report_paths(bool sends, bool receives, status::Reason reason) {
    report(sends ? status::Path::ud : status::Path::kernel,
           receives ? status::Path::ud : status::Path::kernel,
           sends || receives ? status::Reason::none : reason);
}

bool DatagramSocket::activate() {
    try {
        if (!lanes_) lanes_ = std::make_unique<Lanes>(*this);
    } catch (const std::bad_alloc&) {
        return false;
    }
    read_names();
    note_kernel_capacity();
    phase_ = Phase::active;
    return true;
}

void DatagramSocket::withdraw(status::Reason reason) {
    if (phase_ != Phase::active) return;
    phase_ = Phase::withdrawing;
    dismiss_peers(reason);
    if (!closed()) report_paths(false, false, reason);
    lanes_->withdrawn_at = base::now() + (closed() || ports().size() == 0 ? 0ms : grace);
    // With no thread to be had, nothing has been made that needs one.
    if (schedule() != 0) {
        phase_ = Phase::dormant;
        share().release();
    }
}

void DatagramSocket::evict(status::Reason reason) {
    const guest::Lock lock(mutex());
    withdraw(reason);
    if (reason != status::Reason::no_descriptors) return;
    // Without its file, another program could not inherit what is unread.
    collect();
    if (backlog_.empty() && (!lanes_ || inbox().empty())) backlog_.close_file();
}

// It naps, because a sleeper's descriptor must not be made in a vfork child.
void DatagramSocket::await_withdrawal() {
    const auto withdrawing = [this] {
        const guest::Lock lock(mutex());
        return phase_ == Phase::withdrawing;
    };
    for (const base::Time deadline = base::now() + 5s; withdrawing() && base::now() < deadline;)
        base::nap(200us);
}

// Only a queue pair calls this, so lanes_ exists.
void DatagramSocket::attention() {
    schedule();
}

void DatagramSocket::on_task() {
    bool finished = false;
    {
        Ports::Leaving leaving;
        const guest::Lock lock(mutex());
        collect();
        if (lanes_->holding) next_turn((kernel_state() & POLLIN) != 0);
        if (phase_ == Phase::withdrawing) {
            const base::Time end = lanes_->withdrawn_at + (awaits_peers() ? answer_time : 0ms);
            finished = base::now() >= end;
            if (!finished) schedule(end);
        }
        // Before the queue pairs are closed, which may take longer than the next holder waits.
        if (finished) {
            stop_awaiting_peers();
            if (has_unread() && backlog_.open(fd(), policy().handshake)) leave_backlog();
        }
        for (const base::Ref<ud::QueuePair>& port : ports()) {
            if (finished) port->flush();
            port->sweep();
        }
        ports().remove(finished, leaving);
    }
    if (!finished) return tend();
    const guest::Lock lock(mutex());
    inbox().freeze(false);
    if (has_unread() || !backlog_.empty()) notify(POLLIN);
    phase_ = Phase::dormant;
    on_dormant();
    share().release();
    wake();
}

// The program may exit at once, so its datagrams must have left before this returns.
void DatagramSocket::on_close() {
    withdraw(status()->reason);
    if (lanes_) {
        for (const base::Ref<ud::QueuePair>& port : ports()) port->flush();
        if (backlog_.is_open()) leave_backlog();
        discard_unread();
    }
    backlog_.close();
}

void DatagramSocket::forget_parent() {
    Socket::forget_parent();
    static_cast<void>(lanes_.release());
    phase_ = Phase::dormant;
    last_turn_ = Inbox::Turn::nobody;
}

}  // namespace rs::datagram
