// socket(7) and tcp(7): options, ioctls, time-outs, names, and the calls that set a connection up.
#include <linux/sockios.h>
#include <sys/stat.h>

#include <cstring>

#include "tests/support/test.hpp"

namespace rs::test {

TEST_CASE("a connection keeps its identity", "[options][field]") {
    const Pair p;
    struct stat status {};
    REQUIRE(fstat(p.a, &status) == 0);
    REQUIRE(S_ISSOCK(status.st_mode));
    REQUIRE(Address::local(p.a).text() == Address::peer(p.b).text());
    REQUIRE(Address::peer(p.a).text() == Address::local(p.b).text());
    REQUIRE(option(p.a, SOL_SOCKET, SO_TYPE) == SOCK_STREAM);
    REQUIRE(option(p.a, SOL_SOCKET, SO_DOMAIN) == AF_INET);
    REQUIRE(option(p.a, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP);
    REQUIRE(option(p.a, SOL_SOCKET, SO_ACCEPTCONN) == 0);
    REQUIRE(option(p.a, SOL_SOCKET, SO_ERROR) == 0);
    REQUIRE(option(p.a, IPPROTO_TCP, TCP_MAXSEG) > 0);
    REQUIRE(fcntl(p.a, F_GETFL) == O_RDWR);
    REQUIRE(fcntl(p.a, F_GETFD) == 0);
    REQUIRE(isatty(p.a) == 0);

    tcp_info figures{};
    socklen_t length = sizeof figures;
    REQUIRE(getsockopt(p.a, IPPROTO_TCP, TCP_INFO, &figures, &length) == 0);
    REQUIRE(figures.tcpi_state == TCP_ESTABLISHED);
}

TEST_CASE("set-up calls on a connection fail as they should", "[options]") {
    const Pair p;
    const Address peer = Address::peer(p.a);
    const Address any(host4());
    REQUIRE(result(connect(p.a, peer.get(), peer.length)) == -EISCONN);
    REQUIRE(result(bind(p.a, any.get(), any.length)) == -EINVAL);
    REQUIRE(result(listen(p.a, 1)) == -EINVAL);
    REQUIRE(result(accept(p.a, nullptr, nullptr)) == -EINVAL);
    REQUIRE(result(setsockopt(p.a, SOL_SOCKET, SO_RCVTIMEO, "", 1)) == -EINVAL);
    REQUIRE(result(setsockopt(p.a, SOL_SOCKET, SO_LINGER, "", 1)) == -EINVAL);
    REQUIRE(result(setsockopt(p.a, IPPROTO_TCP, 9999, "abcd", 4)) == -ENOPROTOOPT);
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("an unconnected socket and a listener carry nothing", "[options]") {
    const Fd lone = tcp_socket();
    REQUIRE(try_recv(lone) == -ENOTCONN);
    REQUIRE(try_send(lone) == -EPIPE);
    REQUIRE(events_now(lone) == (POLLOUT | POLLHUP));
    const Listener listener(host4(), SOCK_NONBLOCK);
    REQUIRE(try_recv(listener.fd) == -ENOTCONN);
    REQUIRE(events_now(listener.fd) == 0);
    REQUIRE(result(accept(listener.fd, nullptr, nullptr)) == -EAGAIN);
}

TEST_CASE("a refused connection reports ECONNREFUSED", "[options]") {
    const Fd bound = tcp_socket();
    Address address(host4());
    REQUIRE(bind(bound, address.get(), address.length) == 0);
    address = Address::local(bound);
    REQUIRE(result(connect(tcp_socket(), address.get(), address.length)) == -ECONNREFUSED);
    const Fd pending = dial(address, SOCK_NONBLOCK);
    REQUIRE(await(pending, POLLOUT) == (POLLOUT | POLLERR | POLLHUP));
    REQUIRE(option(pending, SOL_SOCKET, SO_ERROR) == ECONNREFUSED);
}

TEST_CASE("one thread connects, sends, then accepts a blocking socket", "[options][field]") {
    const Listener listener(host4(), SOCK_NONBLOCK);
    const Fd client = dial(listener.address);
    put(client, "early");
    const Fd server = listener.accept();
    REQUIRE((fcntl(server, F_GETFL) & O_NONBLOCK) == 0);
    REQUIRE(take(server, 5) == "early");
    promote(client, server);
    Background reader([&] { return try_recv(server); });
    REQUIRE(reader.blocked());
    put(client, "x");
    REQUIRE(reader.get() == 1);
}

TEST_CASE("a second connection waits in the backlog while the first works", "[options][field]") {
    const Pair control;
    const Listener listener;
    const Fd client = dial(listener.address, SOCK_NONBLOCK);
    REQUIRE(talks(control.a, control.b));
    const Fd server = listener.accept(SOCK_NONBLOCK | SOCK_CLOEXEC);
    promote(client, server);
    REQUIRE(fcntl(server, F_GETFD) == FD_CLOEXEC);
    REQUIRE(try_recv(client) == -EAGAIN);
    REQUIRE(try_recv(server) == -EAGAIN);
}

TEST_CASE("every way to set non-blocking mode works, through any copy", "[options][field]") {
    const Pair p;
    const Fd copy(dup(p.b));
    const std::function<int(int)> ways[] = {
        [&](int on) { return fcntl(copy, F_SETFL, on * O_NONBLOCK); },
        [&](int on) { return fcntl64(copy, F_SETFL, on * O_NONBLOCK); },
        [&](int on) { return ioctl(copy, FIONBIO, &on); },
        [&](int on) { return syscall(SYS_fcntl, +copy, F_SETFL, on * O_NONBLOCK); },
    };
    for (const auto& set : ways) {
        REQUIRE(set(1) == 0);
        REQUIRE(try_recv(p.b) == -EAGAIN);
        REQUIRE(set(0) == 0);
        Background reader([&] { return try_recv(p.b); });
        REQUIRE(reader.blocked());
        put(p.a, "x");
        REQUIRE(reader.get() == 1);
    }
}

TEST_CASE("ordinary options read back and keep the lane", "[options]") {
    const Pair p;
    const int settings[][3] = {
        {SOL_SOCKET, SO_KEEPALIVE, 1},
        {SOL_SOCKET, SO_REUSEADDR, 1},
        {SOL_SOCKET, SO_REUSEADDR, 0},
        {SOL_SOCKET, SO_PRIORITY, 3},
        {IPPROTO_IP, IP_TOS, 0x10},
        {IPPROTO_IP, IP_TTL, 9},
        {IPPROTO_TCP, TCP_NODELAY, 0},
        {IPPROTO_TCP, TCP_NODELAY, 1},
        {IPPROTO_TCP, TCP_KEEPIDLE, 30},
        {IPPROTO_TCP, TCP_KEEPINTVL, 5},
        {IPPROTO_TCP, TCP_KEEPCNT, 4},
        {IPPROTO_TCP, TCP_QUICKACK, 1},
        {IPPROTO_TCP, TCP_LINGER2, 10},
        {IPPROTO_TCP, TCP_USER_TIMEOUT, 50'000},
        {IPPROTO_TCP, TCP_NOTSENT_LOWAT, 16384},
    };
    for (const auto& [level, name, value] : settings) {
        set_option(p.a, level, name, value);
        REQUIRE(option(p.a, level, name) == value);
        REQUIRE(talks(p.a, p.b));
    }
    for (const int buffer : {SO_SNDBUF, SO_RCVBUF}) {
        set_option(p.a, SOL_SOCKET, buffer, 50'000);
        REQUIRE(option(p.a, SOL_SOCKET, buffer) == 100'000);
    }
    REQUIRE(setsockopt(p.a, IPPROTO_TCP, TCP_CONGESTION, "reno", 4) == 0);
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("promotion changes no option that the program can read", "[options]") {
    const Pair p;
    for (const int fd : {+p.a, +p.b}) {
        linger value{9, 9};
        socklen_t length = sizeof value;
        REQUIRE(getsockopt(fd, SOL_SOCKET, SO_LINGER, &value, &length) == 0);
        REQUIRE(value.l_onoff == 0);
        REQUIRE(option(fd, SOL_SOCKET, SO_REUSEADDR) == 0);
        REQUIRE(option(fd, SOL_SOCKET, SO_KEEPALIVE) == 0);
        REQUIRE(option(fd, SOL_SOCKET, SO_RCVLOWAT) == 1);
        set_linger(fd, 3);
        REQUIRE(getsockopt(fd, SOL_SOCKET, SO_LINGER, &value, &length) == 0);
        REQUIRE((value.l_onoff == 1 && value.l_linger == 3));
    }
}

TEST_CASE("small buffers bound what a socket holds", "[options]") {
    const Listener listener;
    set_option(listener.fd, SOL_SOCKET, SO_RCVBUF, 16384);
    const Fd a = dial(listener.address);
    const Fd b = listener.accept();
    set_option(a, SOL_SOCKET, SO_SNDBUF, 16384);
    promote(a, b);
    const std::size_t held = fill(a);
    REQUIRE(held >= 16384);
    REQUIRE(held < 1 << 20);
    take_pattern(b, held);
}

TEST_CASE("SO_RCVTIMEO ends a wait with EAGAIN, or with the part that came", "[options]") {
    const Pair p;
    set_timeout(p.b, SO_RCVTIMEO, 100);
    const std::int64_t start = now_ms();
    REQUIRE(try_recv(p.b) == -EAGAIN);
    REQUIRE(now_ms() - start >= 90);
    put(p.a, "abc");
    await_queued(p.b, 3);
    REQUIRE(try_recv(p.b, MSG_WAITALL) == 3);

    set_timeout(p.b, SO_RCVTIMEO, 0);
    Background reader([&] { return try_recv(p.b); });
    sleep_ms(150);
    put(p.a, "x");
    REQUIRE(reader.get() == 1);
}

TEST_CASE("time-outs that come from the listener hold after promotion", "[options]") {
    const Listener listener;
    const timeval timeout{GENERATE(0, -1), 100'000};
    REQUIRE(setsockopt(listener.fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0);
    const Fd a = dial(listener.address);
    const Fd b = listener.accept();
    promote(a, b);
    REQUIRE(try_recv(b) == -EAGAIN);
}

TEST_CASE("SO_SNDTIMEO ends a wait with the part that fitted, then EAGAIN", "[options]") {
    const Pair p;
    set_timeout(p.a, SO_SNDTIMEO, 100);
    const std::string bytes = long_pattern(24 << 20);
    long total = 0;
    long sent = 0;
    while ((sent = result(send(p.a, &bytes[total], bytes.size() - total, 0))) > 0) total += sent;
    REQUIRE(sent == -EAGAIN);
    REQUIRE(total > 0);
    take_pattern(p.b, total);
}

TEST_CASE("SO_RCVLOWAT holds back poll and recv", "[options]") {
    const Pair p(Start::leaves_lane);
    set_option(p.b, SOL_SOCKET, SO_RCVLOWAT, 4);
    put(p.a, "ab");
    await_queued(p.b, 2);
    REQUIRE(quiet(p.b));
    put(p.a, "cd");
    REQUIRE(await(p.b, POLLIN) == POLLIN);
    REQUIRE(try_recv(p.b) == 4);
    Background reader([&] { return try_recv(p.b); });
    put(p.a, "a");
    REQUIRE(reader.blocked());
    put(p.a, "bcde");
    REQUIRE(reader.get() == 5);
    put(p.a, "z");
    await_queued(p.b, 1);
    REQUIRE(try_recv(p.b, MSG_DONTWAIT) == 1);
}

TEST_CASE("SO_PEEK_OFF moves the peek along", "[options]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "abcdef");
    await_queued(p.b, 6);
    const int start = 0;
    if (setsockopt(p.b, SOL_SOCKET, SO_PEEK_OFF, &start, sizeof start) != 0) {
        skip("TCP has SO_PEEK_OFF from Linux 6.9");
    }
    await_queued(p.b, 6);
    char got[5] = {};
    REQUIRE(recv(p.b, got, 2, MSG_PEEK) == 2);
    REQUIRE(recv(p.b, got + 2, 2, MSG_PEEK) == 2);
    REQUIRE(std::string(got) == "abcd");
    REQUIRE(take(p.b, 6) == "abcdef");
}

TEST_CASE("TCP_INQ reports what is left", "[options]") {
    const Pair p;
    set_option(p.b, IPPROTO_TCP, TCP_INQ, 1);
    put(p.a, "abcdef");
    await_queued(p.b, 6);
    const auto left_after = [&](std::size_t count) {
        char got[4];
        iovec piece{got, count};
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
        msghdr message{nullptr, 0, &piece, 1, control, sizeof control, 0};
        REQUIRE(recvmsg(p.b, &message, 0) == static_cast<long>(count));
        REQUIRE(message.msg_controllen == sizeof control);
        int left = 0;
        std::memcpy(&left, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof left);
        return left;
    };
    REQUIRE(left_after(2) == 4);
    REQUIRE(left_after(4) == 0);
    REQUIRE(on_path(p.b));
    put(p.a, "g");
    shutdown(p.a, SHUT_WR);
    await(p.b, POLLRDHUP);
    REQUIRE(left_after(1) == 1);  // the EOF
}

TEST_CASE("the queue ioctls count unread and undelivered bytes", "[options]") {
    const Pair p;
    REQUIRE(ioctl_value(p.b, FIONREAD) == 0);
    REQUIRE(ioctl_value(p.b, SIOCATMARK) == 0);
    put(p.a, "abcdef");
    await_queued(p.b, 6);
    // Programs wait for this before they close, whether or not the peer reads.
    REQUIRE(eventually([&] { return ioctl_value(p.a, SIOCOUTQ) == 0; }));
    take(p.b, 6);
    const std::size_t held = fill(p.a);
    REQUIRE(eventually([&] {
        const std::size_t undelivered = ioctl_value(p.a, SIOCOUTQ);
        return undelivered + ioctl_value(p.b, FIONREAD) >= held;
    }));
    take_pattern(p.b, held);
    REQUIRE(eventually([&] { return ioctl_value(p.a, SIOCOUTQ) == 0; }));
    REQUIRE(ioctl_value(p.a, SIOCOUTQNSD) == 0);
}

TEST_CASE("O_ASYNC and FIOASYNC raise SIGIO", "[options]") {
    const Pair p(Start::leaves_lane);
    catch_signal(SIGIO, SA_RESTART);
    REQUIRE(fcntl(p.b, F_SETOWN, getpid()) == 0);
    SECTION("O_ASYNC") {
        REQUIRE(fcntl(p.b, F_SETFL, O_ASYNC) == 0);
    }
    SECTION("FIOASYNC") {
        int on = 1;
        REQUIRE(ioctl(p.b, FIOASYNC, &on) == 0);
    }
    const int before = signals_caught();
    put(p.a, "x");
    REQUIRE(eventually([&] { return signals_caught() > before; }));
    REQUIRE(take(p.b, 1) == "x");
}

TEST_CASE("an upper-layer protocol can be asked for in mid-stream", "[options]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "hello");
    const long outcome = result(setsockopt(p.a, IPPROTO_TCP, TCP_ULP, "tls", 3));
    REQUIRE((outcome == 0 || outcome == -ENOENT));
    REQUIRE(take(p.b, 5) == "hello");
    REQUIRE(talks(p.a, p.b));
    // The kernel would encrypt, so it must see every byte.
    if (outcome == 0) REQUIRE(info(p.a).send_path == "kernel");
}

TEST_CASE("a Fast Open connection carries its first bytes and the rest", "[options]") {
    const Listener listener;
    set_option(listener.fd, IPPROTO_TCP, TCP_FASTOPEN, 5);
    const Fd a = tcp_socket();
    const Address& to = listener.address;
    const long sent = result(sendto(a, "first", 5, MSG_FASTOPEN, to.get(), to.length));
    if (sent == -EOPNOTSUPP) skip("Fast Open is switched off on this host");
    REQUIRE(sent == 5);
    const Fd b = listener.accept();
    REQUIRE(take(b, 5) == "first");
    for (int i = 0; i < 50; ++i) {
        REQUIRE(talks(a, b));
        sleep_ms(1);
    }
}

TEST_CASE("a negative time-out means no waiting", "[options]") {
    const Pair p;
    const timeval negative{-1, 0};
    REQUIRE(setsockopt(p.b, SOL_SOCKET, SO_RCVTIMEO, &negative, sizeof negative) == 0);
    REQUIRE(try_recv(p.b) == -EAGAIN);
    REQUIRE(setsockopt(p.a, SOL_SOCKET, SO_SNDTIMEO, &negative, sizeof negative) == 0);
    const std::string bytes = long_pattern(24 << 20);
    REQUIRE(send(p.a, bytes.data(), bytes.size(), 0) < static_cast<long>(bytes.size()));
}

TEST_CASE("TCP_ZEROCOPY_RECEIVE takes the bytes that poll has announced", "[options][one-host]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "abcdef");
    await_queued(p.b, 6);
    char got[16] = {};
    struct {
        std::uint64_t window;
        std::uint32_t mapped, left_for_recv, queued, error;
        char* buffer;
        std::uint32_t copied, flags;
    } request{0, 0, 0, 0, 0, got, sizeof got, 0};
    socklen_t length = sizeof request;
    REQUIRE(getsockopt(p.b, IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, &request, &length) == 0);
    REQUIRE(std::string(got) == "abcdef");
}

TEST_CASE("an option or flag that the library does not know returns the socket",
          "[options][one-host]") {
    const Pair p(Start::leaves_lane);
    SECTION("an option") {
        constexpr int receive_priority = 82;
        const int on = 1;
        if (setsockopt(p.a, SOL_SOCKET, receive_priority, &on, sizeof on) != 0)
            skip("SO_RCVPRIORITY is from Linux 6.14");
    }
    SECTION("a flag") {
        REQUIRE(try_send(p.a, 1 << 24) == 1);
        REQUIRE(take(p.b, 1) == "x");
    }
    REQUIRE(info(p.a).send_path == "kernel");
    REQUIRE(talks(p.a, p.b));
}

}  // namespace rs::test
