// Half-close, close, reset, exit and death.
#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr int at_eof = POLLIN | POLLOUT | POLLRDHUP;

}  // namespace

TEST_CASE("after SHUT_WR the peer reads the rest, then EOF, and can reply", "[ending][field]") {
    Pair p;
    put(p.a, "request");
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(take_to_end(p.b) == "request");
    REQUIRE(events_now(p.b) == at_eof);
    put(p.b, "reply");
    REQUIRE(p.b.close() == 0);
    REQUIRE(take_to_end(p.a) == "reply");
    REQUIRE(try_recv(p.a) == 0);
    REQUIRE(try_recv(p.a, MSG_DONTWAIT) == 0);
    REQUIRE(events_now(p.a) == (at_eof | POLLHUP));
}

TEST_CASE("RDHUP is reported while bytes are still unread", "[ending]") {
    const Pair p;
    put(p.a, "unread");
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(await(p.b, POLLRDHUP) == POLLRDHUP);
    REQUIRE(ioctl_value(p.b, FIONREAD) == 6);
    REQUIRE(take_to_end(p.b) == "unread");
}

TEST_CASE("a half-closed connection carries a long reply", "[ending]") {
    Pair p;
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(try_recv(p.b) == 0);
    Background writer([&] {
        put_pattern(p.b, 6 << 20);
        return p.b.close();
    });
    const Ending end = take_pattern_to_end(p.a);
    REQUIRE(end.offset == 6 << 20);
    REQUIRE(end.result == 0);
    REQUIRE(writer.get() == 0);
}

TEST_CASE("writing after SHUT_WR gives EPIPE and SIGPIPE", "[ending]") {
    const Pair p;
    catch_signal(SIGPIPE);
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(try_send(p.a) == -EPIPE);
    REQUIRE(signals_caught() == 0);
    REQUIRE(result(write(p.a, "x", 1)) == -EPIPE);
    REQUIRE(signals_caught() == 1);
    REQUIRE(result(send(p.a, "", 0, 0)) == -EPIPE);
    REQUIRE(signals_caught() == 2);
    REQUIRE(events_now(p.a) == POLLOUT);
}

TEST_CASE("SHUT_WR on a full socket returns at once and loses nothing", "[ending]") {
    const Pair p;
    const std::size_t held = fill(p.a);
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(try_send(p.a) == -EPIPE);
    REQUIRE(events_now(p.a) == POLLOUT);
    const Ending end = take_pattern_to_end(p.b);
    REQUIRE(end.offset == held);
    REQUIRE(end.result == 0);
}

TEST_CASE("after SHUT_RD queued bytes are read, then EOF, and writing goes on", "[ending]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "queued");
    await_queued(p.b, 6);
    REQUIRE(shutdown(p.b, SHUT_RD) == 0);
    REQUIRE(events_now(p.b) == at_eof);
    REQUIRE(take_to_end(p.b) == "queued");
    put(p.b, "still");
    REQUIRE(take(p.a, 5) == "still");
    REQUIRE(events_now(p.a) == POLLOUT);
}

TEST_CASE("SHUT_RD after SHUT_WR keeps the queued bytes, and resets nothing", "[ending]") {
    const Pair p(Start::leaves_lane);
    REQUIRE(shutdown(p.b, SHUT_WR) == 0);
    REQUIRE(try_recv(p.a) == 0);
    put_pattern(p.a, 100'000);
    await_queued(p.b, 100'000);
    REQUIRE(shutdown(p.b, SHUT_RD) == 0);
    const Ending end = take_pattern_to_end(p.b);
    REQUIRE(end.offset == 100'000);
    REQUIRE(end.result == 0);
    REQUIRE((events_now(p.a) & POLLERR) == 0);
}

TEST_CASE("SHUT_RDWR reports a hang-up, and EOF at the peer", "[ending]") {
    const Pair p;
    REQUIRE(result(shutdown(p.a, 7)) == -EINVAL);
    REQUIRE(talks(p.a, p.b));
    REQUIRE(shutdown(p.a, SHUT_RDWR) == 0);
    REQUIRE(events_now(p.a) == (at_eof | POLLHUP));
    REQUIRE(try_recv(p.a) == 0);
    REQUIRE(try_recv(p.b) == 0);
}

TEST_CASE("shutdown wakes a blocked reader, writer and poller of the same socket", "[ending]") {
    const Pair p(Start::leaves_lane);
    fill(p.a);
    Background reader([&] { return try_recv(p.a); });
    Background writer(
        [&] { return result(send(p.a, pattern(0, 1).data(), 1 << 20, MSG_NOSIGNAL)); });
    Background poller([&] { return await(p.a, POLLRDHUP); });
    REQUIRE((reader.blocked() && writer.blocked() && poller.blocked()));
    REQUIRE(shutdown(p.a, SHUT_RDWR) == 0);
    REQUIRE(reader.get() == 0);
    REQUIRE(writer.get() < 1 << 20);
    REQUIRE((poller.get() & POLLRDHUP) != 0);
}

TEST_CASE("close delivers what was written, then EOF", "[ending]") {
    Pair p;
    put_pattern(p.a, 300'000);
    REQUIRE(p.a.close() == 0);
    const Ending end = take_pattern_to_end(p.b);
    REQUIRE(end.offset == 300'000);
    REQUIRE(end.result == 0);
    REQUIRE(events_now(p.b) == at_eof);
}

TEST_CASE("close wakes the peer in recv, poll and epoll", "[ending]") {
    Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLRDHUP | EPOLLET);
    Background reader([&] { return try_recv(p.b); });
    Background poller([&] { return await(p.b, POLLIN); });
    Background waiter([&] { return set.wait_for(p.b); });
    REQUIRE((reader.blocked() && poller.blocked() && waiter.blocked()));
    p.a.close();
    REQUIRE(reader.get() == 0);
    REQUIRE(poller.get() == POLLIN);
    REQUIRE(waiter.get() == (EPOLLIN | EPOLLRDHUP));
}

TEST_CASE("close returns at once though the peer is stopped and the socket full",
          "[ending][field]") {
    const Gate resumed;
    const Pipe count;
    Remote remote([&](int fd) {
        put(fd, "r");
        resumed.wait();
        const Ending end = take_pattern_to_end(fd);
        REQUIRE(end.result == 0);
        REQUIRE(write(count.in, &end.offset, sizeof end.offset) == sizeof end.offset);
    });
    take(remote.fd, 1);
    remote.child.stop();
    const std::uint64_t held = fill(remote.fd);
    REQUIRE(remote.fd.close() == 0);
    remote.child.resume();
    resumed.open();
    REQUIRE(remote.child.wait() == 0);
    std::uint64_t arrived = 0;
    REQUIRE(read(count.out, &arrived, sizeof arrived) == sizeof arrived);
    REQUIRE(arrived == held);
}

TEST_CASE("close with unread bytes resets the connection", "[ending]") {
    Pair p;
    put(p.a, "unread");
    await_queued(p.b, 6);
    p.b.close();
    REQUIRE(settles_at(p.a, at_eof | POLLERR | POLLHUP));
    SECTION("recv reports it once") {
        REQUIRE(try_recv(p.a) == -ECONNRESET);
    }
    SECTION("send reports it once") {
        REQUIRE(try_send(p.a) == -ECONNRESET);
    }
    SECTION("SO_ERROR reports it once") {
        REQUIRE(option(p.a, SOL_SOCKET, SO_ERROR) == ECONNRESET);
    }
    REQUIRE(events_now(p.a) == (at_eof | POLLHUP));
    REQUIRE(try_recv(p.a) == 0);
    REQUIRE(try_send(p.a) == -EPIPE);
    REQUIRE(result(shutdown(p.a, SHUT_WR)) == -ENOTCONN);
}

TEST_CASE("bytes that arrived before a reset can still be read", "[ending]") {
    Pair p;
    put(p.b, "last words");
    await_queued(p.a, 10);
    set_linger(p.b, 0);
    p.b.close();
    REQUIRE((await(p.a, 0) & POLLERR) != 0);
    REQUIRE(try_recv(p.a, MSG_WAITALL) == 10);
    REQUIRE(try_recv(p.a) == -ECONNRESET);
}

TEST_CASE("a reset wakes a blocked writer", "[ending]") {
    Pair p;
    fill(p.a);
    Background writer([&] {
        long sent = 0;
        while (sent >= 0) sent = try_send(p.a);
        return sent;
    });
    REQUIRE(writer.blocked());
    p.b.close();
    REQUIRE(writer.get() == -ECONNRESET);
}

TEST_CASE("the first write to a closed peer succeeds, and the next gives EPIPE", "[ending]") {
    Pair p;
    p.b.close();
    REQUIRE(try_recv(p.a) == 0);
    REQUIRE(try_send(p.a) == 1);
    REQUIRE(settles_at(p.a, at_eof | POLLERR | POLLHUP));
    REQUIRE(try_send(p.a) == -EPIPE);
    REQUIRE(try_recv(p.a) == 0);
}

TEST_CASE("a writer that never reads learns that its peer has closed", "[ending]") {
    Pair p;
    p.b.close();
    long sent = 0;
    REQUIRE(eventually([&] { return (sent = try_send(p.a)) < 0; }));
    REQUIRE((sent == -EPIPE || sent == -ECONNRESET));
}

TEST_CASE("a lingering close returns only once the peer's end has the bytes", "[ending]") {
    Pair p;
    set_linger(p.a, 60);
    set_option(p.b, SOL_SOCKET, SO_RCVBUF, 100'000);
    const std::size_t held = fill(p.a);
    Background closer([&] { return p.a.close(); });
    sleep_ms(500);
    if (closer.done()) await_queued(p.b, static_cast<int>(held));
    const Ending end = take_pattern_to_end(p.b);
    REQUIRE(end.offset == held);
    REQUIRE(end.result == 0);
    REQUIRE(closer.get() == 0);
}

TEST_CASE("a lingering close that runs out of time holds up nothing else", "[ending]") {
    Pair p;
    set_linger(p.a, 1);
    set_option(p.b, SOL_SOCKET, SO_RCVBUF, 100'000);
    const std::size_t held = fill(p.a);
    REQUIRE(p.a.close() == 0);
    const Pair next;
    REQUIRE(take_pattern_to_end(p.b).offset == held);
}

TEST_CASE("connect to AF_UNSPEC resets, and the socket can connect again", "[ending]") {
    const Pair p(Start::leaves_lane);
    const sockaddr nowhere{AF_UNSPEC, {}};
    REQUIRE(connect(p.a, &nowhere, sizeof nowhere) == 0);
    REQUIRE(try_recv(p.b) == -ECONNRESET);
    const Listener listener;
    REQUIRE(connect(p.a, listener.address.get(), listener.address.length) == 0);
    REQUIRE(talks(p.a, listener.accept()));
}

TEST_CASE("every way to exit delivers what was written, then EOF", "[ending]") {
    using Exit = void (*)(int);
    const Exit by_syscall = [](int status) { syscall(SYS_exit_group, status); };
    for (const Exit leave :
         std::initializer_list<Exit>{exit, _exit, _Exit, quick_exit, by_syscall}) {
        Remote remote([&](int fd) {
            put_pattern(fd, 300'000);
            leave(0);
        });
        REQUIRE(remote.child.wait() == 0);
        const Ending end = take_pattern_to_end(remote.fd);
        REQUIRE(end.offset == 300'000);
        REQUIRE(end.result == 0);
    }
}

TEST_CASE("a process with a full socket exits before its peer reads", "[ending]") {
    const Pipe count;
    Remote remote([&](int fd) {
        const std::uint64_t held = fill(fd);
        REQUIRE(write(count.in, &held, sizeof held) == sizeof held);
    });
    REQUIRE(remote.child.wait() == 0);
    std::uint64_t held = 0;
    REQUIRE(read(count.out, &held, sizeof held) == sizeof held);
    const Ending end = take_pattern_to_end(remote.fd);
    REQUIRE(end.offset == held);
    REQUIRE(end.result == 0);
}

TEST_CASE("exit handlers and stdio's last flush can still write", "[ending]") {
    static int connection = -1;
    Remote remote([&](int fd) {
        connection = fd;
        put(fd, "main ");
        std::atexit([] {
            put(connection, "handler ");
            std::fputs("stdio", fdopen(connection, "w"));
        });
    });
    REQUIRE(take_to_end(remote.fd) == "main handler stdio");
}

TEST_CASE("exit while another thread is blocked on the socket gives EOF", "[ending]") {
    Remote remote([&](int fd) {
        const Background reader([fd] { return try_recv(fd); });
        REQUIRE(reader.blocked());
        put(fd, "bye");
    });
    REQUIRE(take_to_end(remote.fd) == "bye");
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("a killed peer wakes a poller, and its bytes can be read", "[ending][field]") {
    Remote remote([](int fd) {
        put(fd, "last words");
        sleep_forever();
    });
    await_queued(remote.fd, 10);
    Background poller([&] { return await(remote.fd, POLLRDHUP); });
    REQUIRE(poller.blocked());
    remote.child.kill();
    REQUIRE((poller.get() & POLLRDHUP) != 0);
    REQUIRE((events_now(remote.fd) & POLLIN) != 0);
    REQUIRE(take(remote.fd, 10) == "last words");
    REQUIRE(try_recv(remote.fd) == result_of_death());
}

TEST_CASE("a killed peer wakes a blocked reader", "[ending]") {
    Remote remote([](int) { sleep_forever(); });
    Background reader([&] { return try_recv(remote.fd); });
    REQUIRE(reader.blocked());
    remote.child.kill();
    REQUIRE(reader.get() == result_of_death());
}

TEST_CASE("a peer killed with unread bytes resets the connection", "[ending][field]") {
    Remote remote([](int fd) {
        put(fd, "r");
        await_queued(fd, 6);
        put(fd, "s");
        sleep_forever();
    });
    take(remote.fd, 1);
    put(remote.fd, "unread");
    take(remote.fd, 1);
    remote.child.kill();
    REQUIRE(try_recv(remote.fd) == -ECONNRESET);
}

TEST_CASE("a reader gets no EOF while a peer dies with unread bytes", "[ending]") {
    const int flags = GENERATE(0, static_cast<int>(MSG_DONTWAIT));
    Remote remote([](int fd) {
        // Its other descriptors then close at another time than the socket, whichever go first.
        for (int i = 0; i < 400; ++i) static_cast<void>(tcp_socket(AF_INET).release());
        put(fd, "r");
        await_queued(fd, 6);
        put(fd, "s");
        sleep_forever();
    });
    take(remote.fd, 1);
    put(remote.fd, "unread");
    take(remote.fd, 1);
    must(kill(remote.child.pid(), SIGKILL), "kill");
    long result = -EAGAIN;
    while (result == -EAGAIN) result = try_recv(remote.fd, flags);
    REQUIRE(result == -ECONNRESET);
}

TEST_CASE("a killed peer wakes a blocked writer", "[ending]") {
    Remote remote([](int) { sleep_forever(); });
    fill(remote.fd);
    Background writer([&] {
        long sent = 0;
        while (sent >= 0) sent = try_send(remote.fd);
        return sent;
    });
    REQUIRE(writer.blocked());
    remote.child.kill();
    REQUIRE(writer.get() == -ECONNRESET);
}

TEST_CASE("what SIOCOUTQ has called delivered outlasts an abortive close", "[ending][one-host]") {
    const std::size_t size = GENERATE(1000, 60'000, 500'000, 2'000'000);
    CAPTURE(size);
    Pair p(Start::unpromoted);
    if (size > 60'000) {
        // Opens the window.
        Background reader([&] { return take_pattern(p.b, 64 << 20), 0; });
        put_pattern(p.a, 64 << 20);
        reader.get();
    }
    promote(p.a, p.b);
    const std::string bytes = long_pattern(size);
    const std::size_t sent = must(send(p.a, bytes.data(), size, MSG_DONTWAIT), "send");
    std::size_t taken = 0;
    // The window may be too small for all of it.
    for (const auto start = now_ms(); ioctl_value(p.a, TIOCOUTQ) != 0; sleep_ms(1)) {
        const std::size_t some = now_ms() - start < 300 ? 0 : std::min(sent - taken, 1UL << 16);
        take_pattern(p.b, some, std::exchange(taken, taken + some));
    }
    set_linger(p.a, 0);
    p.a.close();
    await(p.b, POLLHUP);
    const Ending ending = take_pattern_to_end(p.b, taken);
    REQUIRE(ending.offset == sent);
    REQUIRE(ending.result == -ECONNRESET);
}

}  // namespace rs::test
