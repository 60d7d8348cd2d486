// What a socket keeps through a hand-over that its stopped or dead peer cannot help with.
#include <sched.h>

#include <list>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

void fork_an_idle_child() {
    expect(Child([] {}).wait() == 0, "a child");
}

}  // namespace

TEST_CASE("an epoll set with a silent peer's socket leaves the process one thread",
          "[stopped][one-host]") {
    Remote remote = idle_peer("unread");
    const Epoll set;
    set.add(remote.fd, EPOLLIN);
    REQUIRE(set.wait_for(remote.fd) == EPOLLIN);
    GENERATE(false, true) ? remote.child.kill() : remote.child.stop();
    REQUIRE(result(unshare(CLONE_THREAD)) == 0);
    REQUIRE(set.wait_for(remote.fd) == EPOLLIN);
    REQUIRE(take(remote.fd, 6) == "unread");

    const Pair p;
    set.add(p.b, EPOLLIN);
    promote(p.a, p.b);
}

TEST_CASE("such a set can still be polled, and is still shared with a child",
          "[stopped][one-host]") {
    const Remote remote = idle_peer("unread");
    const Epoll set;
    set.add(remote.fd, EPOLLIN);
    REQUIRE(set.wait_for(remote.fd) == EPOLLIN);
    remote.child.stop();
    must(seteuid(geteuid()), "seteuid");
    SECTION("polled") {
        REQUIRE(await(set.fd, POLLIN) == POLLIN);
    }
    SECTION("shared") {
        remote.child.resume();
        REQUIRE(Child([&] { REQUIRE(set.control(EPOLL_CTL_DEL, remote.fd) == 0); }).wait() == 0);
        REQUIRE(set.quiet());
    }
}

TEST_CASE("a shutdown for reading holds for the next holder", "[stopped][one-host]") {
    const std::string unread = GENERATE("", "unread");
    Remote remote = idle_peer(unread);
    remote.child.stop();
    must(shutdown(remote.fd, SHUT_RD), "shutdown");
    SECTION("a child") {
        REQUIRE(Child([&] { REQUIRE(take_to_end(remote.fd) == unread); }).wait() == 0);
    }
    SECTION("another program") {
        REQUIRE(take(remote.fd, unread.size()) == unread);
        const std::string command = helper("echo-program") + " " + std::to_string(remote.fd);
        must(fcntl(remote.fd, F_SETFD, 0), "F_SETFD");
        REQUIRE(std::system(command.c_str()) == 0);  // NOLINT(cert-env33-c)
    }
}

TEST_CASE("a shutdown for reading reaches a child that was forked before", "[stopped][one-host]") {
    const std::string unread = GENERATE("", "unread");
    const int how = GENERATE(+SHUT_RD, +SHUT_RDWR);
    const bool reads_first = GENERATE(false, true);
    CAPTURE(unread, how, reads_first);
    Remote remote = idle_peer(unread);
    remote.child.stop();
    const Gate gate;
    Child worker([&] {
        if (!reads_first) gate.wait();
        REQUIRE(take_to_end(remote.fd) == unread);
    });
    if (reads_first) sleep_ms(100);
    must(shutdown(remote.fd, how), "shutdown");
    gate.open();
    REQUIRE(worker.wait() == 0);
}

TEST_CASE("after a shutdown for reading, a stopped peer's death is an EOF", "[stopped][one-host]") {
    Remote remote = idle_peer("");
    fork_an_idle_child();
    remote.child.stop();
    must(shutdown(remote.fd, GENERATE(+SHUT_RD, +SHUT_RDWR)), "shutdown");
    remote.child.kill();
    REQUIRE(try_recv(remote.fd) == 0);
}

TEST_CASE("a child finds a dead peer's socket as its parent has left it", "[stopped][one-host]") {
    const bool shuts = GENERATE(false, true);
    Remote remote = idle_peer(shuts ? "unread" : "");
    const Gate gate;
    Child worker([&] {
        gate.wait();
        REQUIRE(try_send(remote.fd) == (shuts ? -EPIPE : 1));
    });
    remote.child.kill();
    await(remote.fd, POLLRDHUP);
    if (shuts) must(shutdown(remote.fd, SHUT_WR), "shutdown");
    gate.open();
    REQUIRE(worker.wait() == 0);
}

TEST_CASE("a child gets the reset that its parent's resend has met", "[stopped][one-host]") {
    const bool closes = GENERATE(false, true);
    for (int round = 0; round < 30; ++round) {
        Remote remote = idle_peer("unread");
        const Gate gate;
        Child worker([&] {
            gate.wait();
            REQUIRE(take(remote.fd, 6) == "unread");
            REQUIRE(try_recv(remote.fd) == -ECONNRESET);
        });
        put_pattern(remote.fd, 3000);
        remote.child.kill();
        sleep_ms(5);
        if (closes) remote.fd.close();
        gate.open();
        REQUIRE(worker.wait() == 0);
    }
}

TEST_CASE("a child reads a dead peer's bytes, whatever its parent does first",
          "[stopped][one-host]") {
    Remote remote = idle_peer("unread");
    const Gate gate;
    Child worker([&] {
        gate.wait();
        REQUIRE(take_to_end(remote.fd) == "unread");
    });
    const std::string deed = GENERATE("fork", "shutdown");
    CAPTURE(deed);
    if (deed == "shutdown") must(shutdown(remote.fd, SHUT_WR), "shutdown");
    remote.child.kill();
    await(remote.fd, POLLRDHUP);
    if (deed == "fork") fork_an_idle_child();
    gate.open();
    REQUIRE(worker.wait() == 0);
}

TEST_CASE("a holder never gets EOF in place of the bytes in another's stand-in",
          "[stopped][one-host]") {
    Remote remote = idle_peer("unread");
    const bool has_read = GENERATE(false, true);
    const Gate gate;
    Child giver([&] {
        gate.wait();
        must(fcntl(remote.fd, F_SETFD, 0), "F_SETFD");
        execl("/bin/true", "true", nullptr);
    });
    remote.child.kill();
    await(remote.fd, POLLRDHUP);
    if (has_read) REQUIRE(take(remote.fd, 2) == "un");
    gate.open();
    REQUIRE(giver.wait() == 0);
    char rest[8];
    REQUIRE(result(read(remote.fd, rest, sizeof rest)) == (lane_expected() ? -ECONNRESET
                                                           : has_read      ? 4
                                                                           : 6));
}

TEST_CASE("a dead peer's bytes outlast a helper that ignores them", "[stopped][one-host]") {
    Remote remote = idle_peer("unread");
    fork_an_idle_child();
    remote.child.kill();
    await(remote.fd, POLLRDHUP);
    must(fcntl(remote.fd, F_SETFD, 0), "F_SETFD");
    REQUIRE(Child([] { execl("/bin/true", "true", nullptr); }).wait() == 0);
    REQUIRE(take_to_end(remote.fd) == "unread");
}

TEST_CASE("a shutdown of both directions is a hang-up", "[stopped][one-host]") {
    const Remote remote = idle_peer("");
    remote.child.stop();
    must(shutdown(remote.fd, SHUT_RDWR), "shutdown");
    REQUIRE(events_now(remote.fd) == (POLLIN | POLLOUT | POLLRDHUP | POLLHUP));
}

TEST_CASE("a dead peer's socket is the same after a fork", "[stopped][one-host]") {
    Remote remote = idle_peer("unread");
    set_option(remote.fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(remote.fd, SOL_SOCKET, SO_PRIORITY, 3);
    SECTION("shut for writing") {
        remote.child.kill();
        await(remote.fd, POLLRDHUP);
        must(shutdown(remote.fd, SHUT_WR), "shutdown");
    }
    SECTION("after its last write") {
        remote.child.kill();
        await(remote.fd, POLLRDHUP);
        REQUIRE(try_send(remote.fd) == 1);
        await(remote.fd, POLLERR);
    }
    SECTION("after its error has been taken") {
        put(remote.fd, "never read");
        remote.child.kill();
        await(remote.fd, POLLERR);
        REQUIRE(option(remote.fd, SOL_SOCKET, SO_ERROR) == ECONNRESET);
    }
    fork_an_idle_child();
    REQUIRE(try_send(remote.fd) == -EPIPE);
    REQUIRE(option(remote.fd, IPPROTO_TCP, TCP_NODELAY) != 0);
    REQUIRE(option(remote.fd, SOL_SOCKET, SO_PRIORITY) == 3);
    REQUIRE(take(remote.fd, 6) == "unread");
}

TEST_CASE("a dead peer's bytes outlast an elder child's look at the socket",
          "[stopped][one-host]") {
    const Listener listener;
    const Gate by_tcp;
    const bool tcp_has_some = GENERATE(false, true);
    Child peer([&] {
        const Fd fd = dial(listener.address);
        follow_promotion(fd);
        if (tcp_has_some) {
            put(fd, "paused,");
            by_tcp.wait();
        }
        put(fd, "unread");
        raise(SIGSTOP);
    });
    const Fd fd = listener.accept();
    const Gate gate;
    Child elder([&] {
        gate.wait();
        events_now(fd);
    });
    lead_promotion(fd);
    if (tcp_has_some) {
        sleep_ms(300);
        REQUIRE(take(fd, 1) == "p");
        by_tcp.open();
    }
    REQUIRE(eventually([&] { return is_in_state(peer.pid(), 'T'); }));
    peer.kill();
    await(fd, POLLRDHUP);
    gate.open();
    REQUIRE(elder.wait() == 0);
    char bytes[32];
    const long count = result(recv(fd, bytes, sizeof bytes, MSG_WAITALL));
    // The child's reset discards what TCP has.
    if (tcp_has_some && lane_expected() && count == -ECONNRESET) return;
    REQUIRE(count == (tcp_has_some ? 12 : 6));
    REQUIRE(try_recv(fd) == 0);
}

TEST_CASE("a dead peer's bytes are there on a copy that takes a standard number",
          "[stopped][one-host]") {
    Remote remote = idle_peer("unread");
    remote.child.kill();
    await(remote.fd, POLLRDHUP);
    close(STDIN_FILENO);
    const int copy = GENERATE(false, true) ? dup(remote.fd) : fcntl(remote.fd, F_DUPFD, 0);
    REQUIRE(copy == STDIN_FILENO);
    REQUIRE(take_to_end(copy) == "unread");
    must(dup2(STDERR_FILENO, copy), "dup2");
}

TEST_CASE("a stopped peer holds its connections up once, not once each", "[stopped][one-host]") {
    constexpr int count = 100;
    const Listener listener;
    const Child peer([&] {
        std::list<Fd> fds;
        for (int i = 0; i < count; ++i) follow_promotion(fds.emplace_back(dial(listener.address)));
        sleep_forever();
    });
    std::list<Fd> fds;
    for (int i = 0; i < count; ++i) lead_promotion(fds.emplace_back(listener.accept()));
    peer.stop();
    // Each wait is some dozens of naps.
    const auto sleeps = [] {
        rusage usage{};
        must(getrusage(RUSAGE_THREAD, &usage), "getrusage");
        return usage.ru_nvcsw;
    };
    const long before = sleeps();
    const bool shuts_down = GENERATE(false, true);
    for (const Fd& fd : fds)
        shuts_down ? void(must(shutdown(fd, SHUT_RDWR), "shutdown")) : request_return(fd);
    REQUIRE(sleeps() - before < 5 * count);
}

TEST_CASE("a reader of a stopped peer does not keep the program from its descriptors",
          "[stopped][one-host]") {
    const rlimit limit{128, 128};
    must(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
    const std::size_t before = exhaust_descriptors();
    const Remote remote(echo);
    Background reader([&] { return try_recv(remote.fd); });
    REQUIRE(reader.blocked());
    remote.child.stop();
    must(seteuid(geteuid()), "seteuid");
    REQUIRE(exhaust_descriptors() == before - 1);
    remote.child.resume();
    put(remote.fd, "x");
    REQUIRE(reader.get() == 1);
}

TEST_CASE("a change of user beside a stopped peer leaves one thread, and a socket to hand on",
          "[stopped]") {
    if (expected_path() == "iwarp") skip("its device does not tell what a stopped peer has taken");
    const Remote remote(echo);
    remote.child.stop();
    must(seteuid(geteuid()), "seteuid");
    REQUIRE(result(unshare(CLONE_THREAD)) == 0);
    must(fcntl(remote.fd, F_SETFD, 0), "fcntl");
    REQUIRE(std::system("true") == 0);  // NOLINT(cert-env33-c)
    remote.child.resume();
    REQUIRE(echoes(remote.fd));
}

TEST_CASE("a daemon keeps its connection to a stopped peer", "[stopped]") {
    if (expected_path() == "iwarp") skip("its device does not tell what a stopped peer has taken");
    const Listener listener;
    const Gate stopped;
    const Gate detached;
    const Child peer([&] {
        const Fd fd = dial(listener.address);
        follow_promotion(fd);
        echo(fd);
    });
    const Pipe promoted;
    Pipe verdict;
    Child starter([&] {
        const Fd fd = listener.accept();
        lead_promotion(fd);
        must(write(promoted.in, "p", 1), "write");
        stopped.wait();
        must(daemon(1, 1), "daemon");
        detached.wait();
        must(write(verdict.in, echoes(fd) ? "y" : "n", 1), "write");
    });
    verdict.in.close();
    char byte = 0;
    must(read(promoted.out, &byte, 1), "read");
    peer.stop();
    stopped.open();
    REQUIRE(starter.wait() == 0);
    peer.resume();
    detached.open();
    REQUIRE((read(verdict.out, &byte, 1) == 1 && byte == 'y'));
}

}  // namespace rs::test
