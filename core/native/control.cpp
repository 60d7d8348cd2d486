// Options and ioctls whose answers the placeholder does not know.
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <cstring>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/native/socket.hpp"

namespace rs::native {
namespace {

// From <netinet/tcp.h>, which cannot be included beside the kernel's longer tcp_info.
constexpr int tcp_syn_sent = 2;
constexpr int tcp_listen = 10;

int segment_size(const rc::Connection& connection) {
    const ibv_sa_path_rec* route = connection.route();
    const bool known = route != nullptr && route->mtu >= IBV_MTU_256 && route->mtu <= IBV_MTU_4096;
    return known ? 128 << route->mtu : 2048;
}

}  // namespace

int Socket::set_option(int fd, int level, int name, const void* value, socklen_t length) {
    {
        const guest::Lock lock(mutex());
        if (level == sol_rdma) {
            const bool started =
                state_ == State::dialling || state_ == State::stream || state_ == State::inherited;
            if (started) return -EINVAL;
            if (const int error = options_.set_rdma(name, value, length)) return error;
            if (state_ == State::listening) resize_listener();
            return 0;
        }
        // Completions for it would never come.
        if (level == SOL_SOCKET && name == SO_ZEROCOPY && state_ != State::kernel) {
            return -EOPNOTSUPP;
        }
    }
    if (const int error = rs::Socket::set_option(fd, level, name, value, length)) return error;
    const guest::Lock lock(mutex());
    if (state_ == State::kernel) return 0;
    const base::Duration interval = options_.probe_interval();
    options_.note(level, name, value, length);
    if (stream_.connection() != nullptr && options_.probe_interval() != interval) {
        stream_.connection()->set_keepalive(options_.probe_interval());
    }
    if (stream_.connection() != nullptr) stream_.connection()->set_no_delay(options_.no_delay());
    if (state_ == State::listening) resize_listener();
    if (level == SOL_SOCKET && name == SO_RCVLOWAT) wake();
    return 0;
}

int Socket::get_option(int fd, int level, int name, void* value, socklen_t* length) {
    {
        const guest::Lock lock(mutex());
        const auto answer = [&](int number) {
            return copy_option(&number, sizeof number, value, length);
        };
        const rc::Connection* connection = stream_.connection();
        if (level == sol_rdma) return options_.get_rdma(name, value, length, connection);
        if (level == SOL_SOCKET) {
            if (name == SO_DOMAIN) return answer(domain_);
            if (name == SO_ACCEPTCONN && state_ == State::listening) return answer(1);
            if (name == SO_ERROR && state_ == State::stream) return answer(stream_.take_error());
            if (name == SO_ERROR && state_ == State::inherited) return answer(EOPNOTSUPP);
        } else if (level == IPPROTO_TCP) {
            if (name == TCP_INFO && managed()) return get_tcp_info(fd, value, length);
            if (name == TCP_MAXSEG && connection != nullptr) {
                return answer(segment_size(*connection));
            }
        }
    }
    return rs::Socket::get_option(fd, level, name, value, length);
}

int Socket::get_tcp_info(int fd, void* value, socklen_t* length) {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (const int error = sys::call_int(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &size)) {
        return error;
    }
    if (state_ == State::dialling) info.tcpi_state = tcp_syn_sent;
    if (state_ == State::listening) info.tcpi_state = tcp_listen;
    if (const rc::Connection* connection = stream_.connection()) {
        const std::uint32_t segment = segment_size(*connection);
        info.tcpi_state = stream_.tcp_state();
        info.tcpi_snd_mss = info.tcpi_rcv_mss = info.tcpi_advmss = info.tcpi_pmtu = segment;
        info.tcpi_snd_cwnd = connection->counters().largest_window / segment;
        info.tcpi_bytes_sent = status()->lane_sent.get();
        info.tcpi_bytes_acked =
            info.tcpi_bytes_sent - std::min<std::uint64_t>(stream_.unsent(), info.tcpi_bytes_sent);
        info.tcpi_bytes_received = status()->lane_received.get() + stream_.unread();
    }
    return copy_option(&info, size, value, length);
}

int Socket::ioctl(int fd, unsigned long request, void* argument) {
    if (request == SIOCINQ || request == SIOCOUTQ || request == SIOCOUTQNSD) {
        const guest::Lock lock(mutex());
        if (state_ == State::listening) return -EINVAL;
        if (state_ == State::stream) {
            if (argument == nullptr) return -EFAULT;
            const int count =
                static_cast<int>(request == SIOCINQ ? stream_.unread() : stream_.unsent());
            std::memcpy(argument, &count, sizeof count);
            return 0;
        }
    }
    return rs::Socket::ioctl(fd, request, argument);
}

}  // namespace rs::native
