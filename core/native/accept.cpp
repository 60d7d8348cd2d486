// Accepting from the CM's queue and the kernel's in turn.
#include <fcntl.h>

#include "core/base/sys.hpp"
#include "core/native/names.hpp"
#include "core/native/socket.hpp"

namespace rs::native {
namespace {

// Keeps other processes that share a blocking listener from taking a connection between our poll
// and our accept, which would leave us asleep in the kernel, deaf to RDMA.
class AcceptLock {
public:
    AcceptLock(int fd, bool needed) : fd_(needed ? fd : -1) { set(F_WRLCK); }
    ~AcceptLock() { set(F_UNLCK); }
    AcceptLock(const AcceptLock&) = delete;
    AcceptLock& operator=(const AcceptLock&) = delete;

private:
    void set(short type) const {
        struct flock whole {};
        whole.l_type = type;
        while (fd_ >= 0 && sys::call(SYS_fcntl, fd_, F_SETLKW, &whole) == -EINTR) continue;
    }

    int fd_;
};

}  // namespace

void Socket::enqueue(rc::Acceptor* from, std::unique_ptr<rc::Connection> connection) {
    const guest::Lock lock(mutex());
    if (from != acceptor_.get() && from != v4_acceptor_.get()) return connection->abort();
    listening_->queue.push_back({from, std::move(connection)});
    notify(POLLIN);
}

std::uint32_t Socket::listener_events() {
    if (!listening_) return 0;
    const bool waiting =
        !listening_->queue.empty() || (listening_->tcp && (kernel_events() & POLLIN) != 0);
    return waiting ? POLLIN | POLLRDNORM : 0;
}

int Socket::accept_rdma(int flags, std::unique_ptr<rc::Connection>& connection) {
    auto& queue = listening_->queue;
    if (queue.empty()) return -EAGAIN;
    int family = domain_;
    if (family == AF_IB) sys::get_option(fd(), SOL_SOCKET, SO_DOMAIN, family);
    const int placeholder = sys::call_int(SYS_socket, family, SOCK_STREAM | flags, 0);
    if (placeholder < 0) return placeholder;
    connection = std::move(queue.front().connection);
    queue.front().from->taken();
    queue.erase(queue.begin());
    return placeholder;
}

int Socket::accept_tcp(sockaddr* address, socklen_t* length, int flags) {
    if (!listening_->tcp || (kernel_events() & POLLIN) == 0) return -EAGAIN;
    const AcceptLock lock(fd(), !nonblocking() && may_have_other_holders());
    kernel_changed();
    if ((kernel_events() & POLLIN) == 0) return -EAGAIN;
    const int accepted = sys::call_int(SYS_accept4, fd(), address, length, flags);
    kernel_changed();
    return accepted;
}

Accepted Socket::accept(int fd, sockaddr* address, socklen_t* length, int flags) {
    if ((flags & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) != 0) return {-EINVAL, {}};
    if (address != nullptr && length == nullptr) return {-EFAULT, {}};
    std::unique_ptr<rc::Connection> connection;
    Options inherited;
    bool not_ours = false;
    const auto attempt = [&]() -> ssize_t {
        not_ours = state_ != State::listening;
        if (not_ours) return 0;
        serve();
        inherited = options_;
        const bool tcp_first = std::exchange(listening_->tcp_first, !listening_->tcp_first);
        int result = tcp_first ? accept_tcp(address, length, flags) : -EAGAIN;
        if (result == -EAGAIN) result = accept_rdma(flags, connection);
        if (result == -EAGAIN && !tcp_first) result = accept_tcp(address, length, flags);
        return result;
    };
    int accepted = static_cast<int>(block(Direction::receive, 0, attempt));
    if (not_ours) accepted = rs::Socket::accept(fd, address, length, flags).fd;
    if (accepted < 0) return {accepted, {}};

    const auto socket = base::make_ref<Socket>(accepted, domain_, policy());
    if (!socket) {
        if (!connection) return {accepted, {}};
        connection->abort();
        sys::call(SYS_close, accepted);
        return {-ENOMEM, {}};
    }
    socket->use();
    if (connection) {
        inherited.replay([&](int level, int name, const void* value, socklen_t size) {
            socket->set_option(accepted, level, name, value, size);
        });
        if (address != nullptr) copy_name(connection->peer_address(), domain_, address, length);
    }
    const guest::Lock lock(socket->mutex());
    if (connection) {
        socket->use_connection(std::move(connection));
    } else {
        socket->use_kernel(not_ours ? status()->reason.load() : status::Reason::plain_peer);
    }
    return {accepted, socket};
}

}  // namespace rs::native
