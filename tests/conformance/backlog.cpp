// Bytes that the peer has not read: where they wait, and what the kernel's limits make of them.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/sockios.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>

#include <deque>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// From now on a resend, and a doorbell, meet a shortage. The program's own write() does not.
void make_our_sends_fail() {
    sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sendto, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sendmsg, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, MSG_NOSIGNAL, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOBUFS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const sock_fprog program{std::size(code), code};
    must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "PR_SET_NO_NEW_PRIVS");
    must(unseen_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, word(&program)), "seccomp");
}

bool write_pattern(int fd, std::size_t count, std::uint64_t offset = 0) {
    return write(fd, pattern(offset, count).data(), count) == static_cast<ssize_t>(count);
}

}  // namespace

TEST_CASE("unread bytes go to TCP, and the lane comes back when the reader does", "[backlog]") {
    const Pair p;
    const std::uint64_t before = kernel_received(p.b);
    put_pattern(p.a, 5000);
    REQUIRE(eventually([&] { return kernel_received(p.b) >= before + 5000; }));
    if (lane_expected()) {
        REQUIRE(info(p.a).pauses == 1);
        REQUIRE(info(p.a).reason == "paused");
    }
    take_pattern(p.b, 5000);
    promote(p.a, p.b);
}

TEST_CASE("a reader with many lanes gets time to come round to each",
          "[backlog][library][one-host]") {
    skip_unless_lane();
    raise_descriptor_limit(2000);
    const std::deque<Pair> others(600);
    const Pair p(Start::leaves_lane);
    const std::uint64_t before = kernel_received(p.b);
    const std::int64_t start = now_ms();
    put(p.a, "x");
    REQUIRE(eventually([&] { return kernel_received(p.b) > before; }));
    CHECK(now_ms() - start >= 250);
    CHECK(take(p.b, 1) == "x");
}

TEST_CASE("bytes that go to TCP raise no second edge", "[backlog][epoll]") {
    const Remote echo([](int fd) {
        for (;;) put(fd, take(fd, 1));
    });
    const Epoll set;
    set.add(echo.fd, EPOLLIN | EPOLLET);
    put(echo.fd, "x");
    REQUIRE(set.wait_for(echo.fd) == EPOLLIN);
    const std::int64_t start = now_ms();
    bool quiet = true;
    REQUIRE(eventually([&] {
        quiet = set.quiet();
        return !quiet || !lane_expected() || info(echo.fd).reason == "paused";
    }));
    quiet = quiet && set.quiet();
    CAPTURE(now_ms() - start, lane_expected() ? info(echo.fd).reason : "");
    REQUIRE(quiet);
    put(echo.fd, "y");
    REQUIRE(set.wait_for(echo.fd) == EPOLLIN);
    REQUIRE(take(echo.fd, 2) == "xy");
}

TEST_CASE("a reader that waits never needs a pause", "[backlog][one-host]") {
    const int way = GENERATE(0, 1, 2);
    Remote remote([way](int fd) {
        const Epoll set;
        if (way == 2) set.add(fd, EPOLLIN | EPOLLET);
        for (;;) {
            if (way == 1) await(fd, POLLIN);
            if (way == 2) expect(set.wait_for(fd) == EPOLLIN, "an event");
            put(fd, take(fd, 1));
        }
    });
    for (int i = 0; i < 300; ++i) {
        usleep(i % 100 == 0 ? 100'000 : i);
        put(remote.fd, "x");
        take(remote.fd, 1);
    }
    // A reader that loses its CPU for long enough looks the same, but not round after round.
    REQUIRE(info(remote.fd).pauses <= 3);
    REQUIRE(eventually([&] {
        put(remote.fd, "x");
        return take(remote.fd, 1) == "x" && on_path(remote.fd);
    }));
}

TEST_CASE("a reader that bypasses libc gets its bytes, and is soon not late",
          "[backlog][one-host]") {
    const Pair p(Start::leaves_lane);
    for (int i = 0; i < 500; ++i) {
        put(p.a, "x");
        char byte = 0;
        REQUIRE(unseen_call(SYS_read, p.b, word(&byte), 1) == 1);
    }
    REQUIRE(info(p.a).pauses <= 5);
}

TEST_CASE("an edge-triggered reader that bypasses libc gets its bytes", "[backlog][epoll]") {
    const Pair p(Start::leaves_lane);
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLET);
    set_nonblocking(p.b);
    for (const char* text : {"x", "y"}) {
        put(p.a, text);
        char byte = 0;
        while (byte != *text) {
            REQUIRE(set.wait_for(p.b, 20'000) == EPOLLIN);
            unseen_call(SYS_read, p.b, word(&byte), 1);
        }
    }
    CHECK((info(p.a).pauses != 0) == lane_expected());
}

TEST_CASE("an epoll_wait that bypasses libc hears of bytes", "[backlog][epoll][one-host]") {
    const std::uint32_t mode = GENERATE(0U, std::uint32_t{EPOLLET}, std::uint32_t{EPOLLONESHOT});
    const Pair early(Start::unpromoted);
    const Pair late(Start::leaves_lane);
    const Epoll set;
    set.add(early.b, EPOLLIN | (mode & EPOLLET));
    promote(early.a, early.b);
    set.add(late.b, EPOLLIN | mode);
    const auto wait = [&set](int timeout_ms) {
        epoll_event event{};
        const long count = unseen_call(SYS_epoll_pwait, set.fd, word(&event), 1, timeout_ms);
        return count == 1 ? event.data.fd : -1;
    };
    for (const Pair* p : {&early, &late}) {
        put(p->a, "x");
        REQUIRE(wait(20'000) == p->b);
        REQUIRE(take(p->b, 1) == "x");
        CHECK((info(p->a).pauses != 0) == lane_expected());
    }
    set.modify(early.b, EPOLLOUT);
    REQUIRE(set.control(EPOLL_CTL_DEL, early.b) == 0);
    REQUIRE(wait(0) == -1);
    set.modify(late.b, EPOLLOUT | mode);
    REQUIRE(wait(0) == late.b);
    set.modify(late.b, EPOLLOUT | mode);
    epoll_event events[2];
    REQUIRE(epoll_wait(set.fd, events, 2, 0) == 1);
}

TEST_CASE("waits through libc and past it may take turns on one set",
          "[backlog][epoll][one-host]") {
    const Pair reads(Start::leaves_lane);
    const Pair writes(Start::leaves_lane);
    const Pair fired(Start::leaves_lane);
    const Epoll set;
    set.add(reads.b, EPOLLIN);
    set.add(writes.a, 0);
    set.add(fired.a, EPOLLOUT | EPOLLONESHOT);
    REQUIRE(set.wait_for(fired.a) == EPOLLOUT);
    epoll_event events[4];
    const auto wait = [&] {
        const long count = unseen_call(SYS_epoll_pwait, set.fd, word(events), 4, 30'000);
        return count == 1 ? events[0].data.fd : -1;
    };

    put(reads.a, "x");
    REQUIRE(wait() == reads.b);
    CHECK((info(reads.a).pauses != 0) == lane_expected());
    REQUIRE(epoll_wait(set.fd, events, 4, 0) == 1);
    REQUIRE(take(reads.b, 1) == "x");
    REQUIRE(set.quiet());

    set.modify(writes.a, EPOLLOUT);
    REQUIRE(wait() == writes.a);
    REQUIRE(epoll_wait(set.fd, events, 4, 0) == 1);
    promote(writes.a, writes.b);
}

TEST_CASE("a reader that is always late gets a file whole, and is ready only while it has bytes",
          "[backlog][one-host]") {
    constexpr off_t size = 300'000;
    const Pair p;
    const Fd file = file_with(long_pattern(size));
    set_nonblocking(p.a);
    for (int round = 0; round < 6; ++round) {
        for (off_t sent = 0; sent < size;) {
            REQUIRE(await(p.a, POLLOUT) == POLLOUT);
            REQUIRE(sendfile(p.a, file, &sent, size - sent) > 0);
        }
        sleep_ms(300);
        for (off_t taken = 0; taken < size; taken += 5000) {
            REQUIRE(await(p.b, POLLIN) == POLLIN);
            take_pattern(p.b, 5000, taken);
        }
        REQUIRE((quiet(p.b) && try_recv(p.b, MSG_DONTWAIT) == -EAGAIN));
    }
    CHECK((info(p.a).pauses != 0) == lane_expected());
}

TEST_CASE("SIOCOUTQ and TCP_USER_TIMEOUT see a peer that does not read", "[backlog]") {
    const Pair p(Start::leaves_lane);
    set_option(p.b, SOL_SOCKET, SO_RCVBUF, 65536);
    const std::size_t held = fill(p.a);
    REQUIRE(eventually([&] {
        return static_cast<std::size_t>(ioctl_value(p.a, SIOCOUTQ)) + ioctl_value(p.b, SIOCINQ) >=
                   held &&
               ioctl_value(p.a, SIOCOUTQNSD) != 0;
    }));
    set_option(p.a, IPPROTO_TCP, TCP_USER_TIMEOUT, 300);
    long sent = 0;
    while (sent >= 0) sent = result(send(p.a, pattern(0, 1).data(), 65536, MSG_NOSIGNAL));
    REQUIRE(sent == -ETIMEDOUT);
}

TEST_CASE("TCP_NOTSENT_LOWAT bounds what a socket takes, and SO_SNDBUF makes room", "[backlog]") {
    const Pair p(Start::leaves_lane);
    set_option(p.b, SOL_SOCKET, SO_RCVBUF, 65536);
    set_option(p.a, SOL_SOCKET, SO_SNDBUF, 50'000);
    std::size_t held = 0;
    SECTION("the mark") {
        set_option(p.a, SOL_SOCKET, SO_SNDBUF, 4 << 20);
        set_option(p.a, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 16384);
        REQUIRE((held = fill(p.a)) <= 512 << 10);
        REQUIRE(option(p.a, IPPROTO_TCP, TCP_NOTSENT_LOWAT) == 16384);
    }
    SECTION("the buffer") {
        held = fill(p.a);
        REQUIRE(option(p.a, SOL_SOCKET, SO_SNDBUF) == 100'000);
        set_option(p.a, SOL_SOCKET, SO_SNDBUF, 200'000);
        REQUIRE(try_send(p.a, MSG_DONTWAIT) == 1);
    }
    take_pattern(p.b, held);
}

TEST_CASE("a resend that TCP refuses holds nobody up, and loses nothing", "[backlog][one-host]") {
    const int way = GENERATE(0, 1, 2, 3);
    const Gate done;
    Remote remote([&](int fd) {
        make_our_sends_fail();
        REQUIRE(write_pattern(fd, 50'000));
        if (way == 1) close(fd);
        if (way == 2) REQUIRE(seteuid(geteuid()) == 0);
        if (way == 3) shutdown(fd, SHUT_WR);
        done.open();
        if (way == 2) REQUIRE(write_pattern(fd, 1000, 50'000));
        if (way == 3) sleep_forever();
    });
    done.wait();
    if (way < 2) REQUIRE(remote.child.wait() == 0);
    const Ending end = take_pattern_to_end(remote.fd);
    REQUIRE(end.offset == (way == 2 ? 51'000 : 50'000));
    REQUIRE(end.result == 0);
}

TEST_CASE("a wake-up that meets a shortage is sent again", "[backlog][one-host]") {
    Remote remote([](int fd) { echo(fd); });
    sleep_ms(glance_ms);
    const std::uint64_t pauses = info(remote.fd).pauses;
    for (int i = 0; i < 10; ++i) {
        Background([&] {
            make_our_sends_fail();
            return write(remote.fd, "x", 1);
        }).get();
        REQUIRE(take(remote.fd, 1) == "x");
        sleep_ms(5);
    }
    REQUIRE(info(remote.fd).pauses <= pauses + 3);
}

TEST_CASE("a killed peer's socket acts as one whose peer has closed", "[backlog][one-host]") {
    Remote remote([](int fd) {
        put(fd, "last words");
        raise(SIGKILL);
    });
    const std::string local = Address::local(remote.fd).text();
    const std::string peer = Address::peer(remote.fd).text();
    const Fd copy(dup(remote.fd));
    const Epoll set;
    set.add(remote.fd, EPOLLIN | EPOLLRDHUP);
    remote.child.wait();
    if (GENERATE(false, true)) REQUIRE(fdopen(remote.fd, "r") != nullptr);
    REQUIRE(settles_at(copy, POLLIN | POLLOUT | POLLRDHUP));
    REQUIRE(set.wait_for(remote.fd) == (EPOLLIN | EPOLLRDHUP));
    REQUIRE(option(copy, SOL_SOCKET, SO_ERROR) == 0);
    REQUIRE(Address::local(copy).text() == local);
    REQUIRE(Address::peer(copy).text() == peer);
    REQUIRE(take_to_end(copy) == "last words");
    REQUIRE(try_send(copy) == 1);
    REQUIRE(settles_at(copy, POLLIN | POLLOUT | POLLRDHUP | POLLERR | POLLHUP));
    REQUIRE(try_send(copy) == -EPIPE);
    REQUIRE(try_recv(copy) == 0);
}

TEST_CASE("a peer that asked for a reset gives one when it is killed", "[backlog]") {
    Remote remote([](int fd) {
        set_linger(fd, 0);
        raise(SIGKILL);
    });
    REQUIRE(try_recv(remote.fd) == -ECONNRESET);
}

TEST_CASE("options hold while the peer is stopped", "[options]") {
    Remote remote([](int fd) {
        put(fd, "abcdef");
        sleep_forever();
    });
    await_queued(remote.fd, 6);
    remote.child.stop();
    SECTION("a negative time-out") {
        const timeval negative{-1, 0};
        for (const int name : {SO_RCVTIMEO, SO_SNDTIMEO})
            REQUIRE(setsockopt(remote.fd, SOL_SOCKET, name, &negative, sizeof negative) == 0);
        REQUIRE(take(remote.fd, 6) == "abcdef");
        REQUIRE(try_recv(remote.fd) == -EAGAIN);
        const std::string bytes = long_pattern(24 << 20);
        REQUIRE(send(remote.fd, bytes.data(), bytes.size(), 0) < std::ssize(bytes));
    }
    SECTION("SO_PEEK_OFF, which TCP has from Linux 6.9") {
        const int start = 2;
        const bool moves =
            setsockopt(remote.fd, SOL_SOCKET, SO_PEEK_OFF, &start, sizeof start) == 0;
        Background waker([&] {
            sleep_ms(glance_ms);
            remote.child.resume();
            return 0;
        });
        char got[3] = {};
        REQUIRE(recv(remote.fd, got, 2, MSG_PEEK) == 2);
        REQUIRE(std::string(got) == (moves ? "cd" : "ab"));
        waker.get();
        REQUIRE(take(remote.fd, 6) == "abcdef");
    }
}

TEST_CASE("a negative time-out that a forked child sets holds for its parent", "[options]") {
    const Pair p(Start::leaves_lane);
    Child child([&] {
        const timeval negative{-1, 0};
        must(setsockopt(p.b, SOL_SOCKET, SO_RCVTIMEO, &negative, sizeof negative), "setsockopt");
    });
    REQUIRE(child.wait() == 0);
    for (int round = 0; round < 300; ++round, sleep_ms(1)) {
        put(p.a, "x");
        await_queued(p.b, 1);
        REQUIRE(try_recv(p.b) == 1);
    }
    REQUIRE(try_recv(p.b) == -EAGAIN);
}

TEST_CASE("once nothing is unacknowledged, an abortive close loses nothing",
          "[backlog][one-host]") {
    const Listener listener;
    set_option(listener.fd, SOL_SOCKET, SO_RCVBUF, 64 << 10);
    Fd writer = dial(listener.address);
    const Fd reader = listener.accept();
    promote(writer, reader);
    constexpr std::size_t size = 1 << 20;
    put(reader, "unread");
    Background closer([&] {
        put(writer, std::string(size, 'x'));
        const bool delivered = eventually([&] { return ioctl_value(writer, SIOCOUTQ) == 0; });
        writer.close();
        return delivered;
    });
    std::size_t read = 0;
    char piece[16 << 10];
    for (ssize_t got = 0; (got = recv(reader, piece, sizeof piece, 0)) > 0; sleep_ms(1))
        read += got;
    REQUIRE(closer.get() == 1);
    REQUIRE(read == size);
}

}  // namespace rs::test
