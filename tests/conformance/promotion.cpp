// Promotion itself: when it happens, between whom, and what it costs when it does not.
#include <linux/seccomp.h>
#include <net/if.h>

#include <list>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// Enough exchanges, slowly enough, for any search to have ended.
void keep_talking(int a, int b) {
    for (int i = 0; i < 100; ++i) {
        expect(talks(a, b), "an exchange");
        sleep_ms(1);
    }
}

bool stays_on_kernel(int fd) {
    const Info now = info(fd);
    const bool explained = !now.reason.empty() && !now.explanation.empty();
    return now.send_path == "kernel" && now.receive_path == "kernel" &&
           (explained || !lane_expected());
}

// Promotes a connection whose server and client run as the given users.
bool promotes_between(uid_t server_user, uid_t client_user) {
    const Listener listener;
    Child server([&] {
        become_user(server_user);
        const Fd fd = listener.accept();
        follow_promotion(fd);
        echo(fd);
    });
    Child client([&] {
        become_user(client_user);
        const Fd fd = dial(listener.address);
        lead_promotion(fd);
        expect(echoes(fd), "an echo");
    });
    return client.wait() == 0 && server.wait() == 0;
}

}  // namespace

TEST_CASE("promotion reaches a peer that is blocked in recv, poll or epoll", "[promotion]") {
    const int way = GENERATE(0, 1, 2, 3);
    const Pair p(Start::unpromoted);
    const Epoll set;
    if (way >= 2) set.add(p.b, way == 2 ? EPOLLIN : EPOLLIN | EPOLLET);
    Background server([&] {
        for (;;) {
            if (way == 1) await(p.b, POLLIN);
            if (way >= 2) expect(set.wait_for(p.b) == EPOLLIN, "an event");
            long got = 0;
            while ((got = try_recv(p.b, way == 0 ? 0 : MSG_DONTWAIT)) > 0) put(p.b, "y");
            if (got != -EAGAIN) return got;
        }
    });
    const auto exchange = [&] {
        expect(server.blocked(), "the server to wait");
        put(p.a, "x");
        return take(p.a, 1) == "y";
    };
    REQUIRE(eventually([&] {
        const std::uint64_t before = kernel_received(p.b);
        expect(exchange(), "an answer");
        return on_path(p.a) && on_path(p.b) && (kernel_received(p.b) == before) == lane_expected();
    }));
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(server.get() == 0);
}

TEST_CASE("a reader that sleeps through the other direction's promotion wakes", "[promotion]") {
    const Pair p(Start::unpromoted);
    Background reader([&] { return try_recv(p.a); });
    Background poller([&] { return await(p.a, POLLRDHUP); });
    REQUIRE((reader.blocked() && poller.blocked()));
    REQUIRE(eventually([&] {
        put(p.a, "x");
        return take(p.b, 1) == "x" && info(p.b).receive_path == expected_path();
    }));
    put(p.b, "y");
    REQUIRE(reader.get() == 1);
    REQUIRE(shutdown(p.b, SHUT_WR) == 0);
    REQUIRE(poller.get() == POLLRDHUP);
}

TEST_CASE("bytes still queued in the kernel come before the lane's", "[promotion]") {
    const Pair p(Start::unpromoted);
    std::size_t sent = 500'000;
    std::size_t received = 0;
    put_pattern(p.a, sent);
    REQUIRE(eventually([&] {
        put_pattern(p.a, 10, std::exchange(sent, sent + 10));
        take_pattern(p.b, 1, received++);
        return info(p.a).send_path == expected_path();
    }));
    std::string rest(sent - received, '\0');
    REQUIRE(recv(p.b, rest.data(), rest.size(), MSG_WAITALL) == std::ssize(rest));
    verify(received, rest);
}

TEST_CASE("peek and FIONREAD see across a switch in either direction", "[promotion]") {
    const Pair p(Start::unpromoted);
    std::size_t sent = 0;
    const auto all_visible = [&] {
        put_pattern(p.a, 10, std::exchange(sent, sent + 10));
        await_queued(p.b, static_cast<int>(sent));
        std::string seen(sent, '\0');
        return recv(p.b, seen.data(), sent, MSG_PEEK) == std::ssize(seen) &&
               seen == pattern(0, sent);
    };
    REQUIRE(eventually([&] {
        expect(all_visible(), "every byte");
        return info(p.a).send_path == expected_path();
    }));
    REQUIRE(all_visible());
    request_return(p.a);
    REQUIRE(all_visible());
    take_pattern(p.b, sent);
}

TEST_CASE("a returned connection keeps its unread bytes, and is promoted again", "[promotion]") {
    const Pair p(Start::leaves_lane);
    for (const int returner : {+p.a, +p.b}) {
        put_pattern(p.a, 100'000);
        put_pattern(p.b, 100'000, 5);
        take_pattern(p.b, 777);
        request_return(returner);
        take_pattern(p.b, 100'000 - 777, 777);
        take_pattern(p.a, 100'000, 5);
        promote(p.a, p.b);
    }
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("IPv6 and v4-mapped connections are promoted", "[promotion]") {
    REQUIRE_NOTHROW(Pair(Start::on_lane, host6()));
    const std::string mapped = "::ffff:" + host4();
    for (const auto& [server, client] :
         {std::pair(mapped, host4()), std::pair(host4(), mapped), std::pair(mapped, mapped)}) {
        const Listener listener(server);
        const Fd a = dial(Address(client, listener.address.port()));
        promote(a, listener.accept());
    }
}

TEST_CASE("connections are promoted across users", "[promotion]") {
    skip_unless_root();
    REQUIRE(promotes_between(0, 65534));
    REQUIRE(promotes_between(65534, 0));
    REQUIRE(promotes_between(65533, 65534));
}

TEST_CASE("a host's own address is as good as loopback", "[promotion][one-host]") {
    enter_private_network();
    const Address own("198.51.100.1");
    ifreq request{.ifr_ifrn = {"lo:1"}, .ifr_ifru = {.ifru_addr = *own.get()}};
    REQUIRE(ioctl(tcp_socket(), SIOCSIFADDR, &request) == 0);
    REQUIRE_NOTHROW(Pair(Start::on_lane, "198.51.100.1"));
    REQUIRE_NOTHROW(Pair(Start::on_lane, "127.0.0.2"));
}

TEST_CASE("a plain client sees only the program's bytes", "[promotion][field]") {
    const Listener listener;
    const Fd plain = dial_unseen(listener.address);
    Fd ours = listener.accept();
    keep_talking(ours, plain);
    REQUIRE(stays_on_kernel(ours));
    REQUIRE(kernel_received(plain) == 400);
    ours.close();
    REQUIRE(try_recv(plain) == 0);
}

TEST_CASE("a plain server sees only the program's bytes", "[promotion][field]") {
    const Listener listener;
    const Fd ours = dial(listener.address, SOCK_NONBLOCK);
    const Epoll set;
    set.add(ours, EPOLLIN | EPOLLOUT | EPOLLET);
    const Fd plain(must(unseen_call(SYS_accept, listener.fd), "accept"));
    REQUIRE(set.wait_for(ours) == EPOLLOUT);
    keep_talking(ours, plain);
    put(plain, "reply");
    REQUIRE(set.wait_for(ours) == (EPOLLIN | EPOLLOUT));
    REQUIRE(stays_on_kernel(ours));
    REQUIRE(kernel_received(plain) == 400);
}

TEST_CASE("a write that bypasses libc is never lost in silence", "[promotion]") {
    const Pair p(Start::leaves_lane);
    REQUIRE(unseen_call(SYS_write, p.a, word("x"), 1) == 1);
    const long got = try_recv(p.b);
    REQUIRE((got == 1 || got == -ECONNRESET));
}

TEST_CASE("nor is one that the lane's bytes overtake, on a socket that a fork has seen",
          "[promotion][one-host]") {
    const Pair p(Start::unpromoted);
    REQUIRE(Child([] {}).wait() == 0);
    promote(p.a, p.b);
    REQUIRE(unseen_call(SYS_write, p.a, word("1"), 1) == 1);
    send(p.a, "2", 1, MSG_NOSIGNAL);
    shutdown(p.a, SHUT_WR);
    std::string got;
    long count = 0;
    for (char byte = 0; (count = result(recv(p.b, &byte, 1, 0))) == 1;) got += byte;
    REQUIRE((got == "12" || count == -ECONNRESET));
}

TEST_CASE("by default a quiet connection stays, and a busy one is promoted", "[promotion]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Pair p(Start::unpromoted);
    for (int i = 0; i < 20; ++i) {
        REQUIRE(talks(p.a, p.b));
        sleep_ms(2);
    }
    REQUIRE(stays_on_kernel(p.a));
    REQUIRE(thread_count() == 1);
    for (int i = 0; i < 1000; ++i) talks(p.a, p.b);
    promote(p.a, p.b);
}

TEST_CASE("by default a one-way bulk stream is promoted", "[promotion]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Pair p(Start::unpromoted);
    REQUIRE(eventually([&] {
        const std::uint64_t before = kernel_received(p.b);
        put_pattern(p.a, 500'000);
        take_pattern(p.b, 500'000);
        return (kernel_received(p.b) == before) == lane_expected();
    }));
}

TEST_CASE("promote-after sets the threshold", "[promotion]") {
    restart_with({"RS_PROMOTE_AFTER=20"});
    const Pair p(Start::unpromoted);
    for (int i = 0; i < 5; ++i) talks(p.a, p.b);
    sleep_ms(glance_ms);
    REQUIRE(stays_on_kernel(p.a));
    REQUIRE(thread_count() == 1);
    for (int i = 0; i < 10; ++i) talks(p.a, p.b);
    if (lane_expected()) REQUIRE(info(p.a).reason != "below_threshold");
    promote(p.a, p.b);
}

TEST_CASE("via=none keeps a program on the kernel", "[promotion]") {
    restart_with({"RS_VIA=none"});
    const Pair p(Start::unpromoted);
    keep_talking(p.a, p.b);
    REQUIRE(kernel_received(p.b) == 400);
    REQUIRE(thread_count() == 1);
}

TEST_CASE("require promotes at once", "[promotion]") {
    restart_with({"RS_REQUIRE=1", "RS_PROMOTE_AFTER"});
    Remote remote([](int fd) { echo(fd); });
    REQUIRE(echoes(remote.fd));
    if (lane_expected()) REQUIRE(kernel_received(remote.fd) < 150);
}

TEST_CASE("require fails a connection to a plain peer", "[promotion][library]") {
    skip_unless_lane();
    restart_with({"RS_REQUIRE=1"});
    const Listener listener;
    const Fd plain = dial_unseen(listener.address);
    const Fd ours = listener.accept();
    REQUIRE(eventually([&] { return try_send(ours) < 0; }));
}

TEST_CASE("before promotion the library makes no system call of its own", "[promotion]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Listener listener;
    const Epoll set;
    Child child([&] {
        const auto serve_one = [&] {
            const Fd a = dial(listener.address);
            const Fd b = listener.accept();
            set.add(b, EPOLLIN);
            for (int i = 0; i < 10; ++i) {
                put(a, "x");
                expect(set.wait_for(b, -1) == EPOLLIN, "an event");
                await(b, POLLIN);
                take(b, 1);
            }
        };
        serve_one();  // the first call may set the library up
        std::vector<long> own{SYS_socket, SYS_setsockopt, SYS_connect,   SYS_accept4,
                              SYS_sendto, SYS_recvfrom,   SYS_epoll_ctl, SYS_epoll_pwait,
                              SYS_ppoll,  SYS_close,      SYS_exit_group};
#ifdef SYS_poll
        own.insert(own.end(), {SYS_poll, SYS_epoll_wait});
#endif
        install_unseen_filter(own, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
        for (int i = 0; i < 50; ++i) serve_one();
        unseen_call(SYS_exit_group, 0);
    });
    REQUIRE(child.wait() == 0);
}

TEST_CASE("an unpromoted connection costs at most 512 bytes", "[promotion][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    constexpr long count = 4000;
    raise_descriptor_limit(2 * count + 100);
    const Listener listener;
    const auto open_one = [&] {
        const int a = dial(listener.address).release();
        talks(a, listener.accept().release());
    };
    open_one();
    const long before = anonymous_kib();
    for (long i = 0; i < count; ++i) open_one();
    REQUIRE((anonymous_kib() - before) * 1024 / (2 * count) <= 512);
}

TEST_CASE("an idle server uses no CPU", "[promotion][field]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    const Background reader([&] { return try_recv(p.a); });
    REQUIRE(reader.blocked());
    REQUIRE(set.quiet());
    const long before = cpu_time_ms();
    for (int i = 0; i < 10; ++i) REQUIRE(set.wait_for(p.b, 100) == 0);
    REQUIRE(cpu_time_ms() - before < 50);
    put(p.b, "x");
    REQUIRE(eventually([&] { return reader.done(); }));
}

TEST_CASE("thousands of promoted connections echo through one set", "[promotion][field]") {
    const std::size_t count = setting("RSTEST_CONNECTIONS", 5000);
    raise_descriptor_limit(count + 100);
    const Listener listener;
    Child server([&] {
        const Epoll set;
        set.add(listener.fd, EPOLLIN);
        for (epoll_event event{}; epoll_wait(set.fd, &event, 1, -1) == 1;) {
            if (event.data.fd == listener.fd) {
                set.add(listener.accept().release(), EPOLLIN);
            } else {
                put(event.data.fd, take(event.data.fd, 4));
            }
        }
    });
    std::list<Fd> clients;
    while (clients.size() < count)
        expect(echoes(clients.emplace_back(dial(listener.address))), "an echo");
    std::size_t promoted = 0;
    for (std::size_t previous = count; promoted != count && promoted != previous;) {
        previous = promoted;
        eventually([&] {
            promoted = 0;
            for (const Fd& fd : clients) promoted += echoes(fd) && on_path(fd) ? 1 : 0;
            return promoted > previous;
        });
    }
    for (const Fd& fd : clients) {
        if (!on_path(fd)) UNSCOPED_INFO("a client " << describe(fd));
    }
    REQUIRE(promoted == count);
    REQUIRE(descriptor_count() < count + 100);
}

TEST_CASE("a return leaves nothing unacknowledged that would hold up a small write",
          "[promotion][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    skip_unless_lane();
    int held = 0;
    for (int round = 0; round < 20; ++round) {
        const Pair p(Start::unpromoted);
        REQUIRE(eventually([&] {
            for (int i = 0; i < 10'000 && !(on_path(p.a) && on_path(p.b)); ++i) talks(p.a, p.b);
            return on_path(p.a);
        }));
        request_return(p.a);
        sleep_ms(5);
        held += ioctl_value(p.a, TIOCOUTQ) + ioctl_value(p.b, TIOCOUTQ) != 0 ? 1 : 0;
    }
    // A busy machine may keep the peer from its answer.
    REQUIRE(held < 5);
}

TEST_CASE("a server that keeps changing its user is promoted ever less often",
          "[promotion][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    Remote remote(echo);
    int promotions = 0;
    for (int round = 0; round < 200; ++round) {
        for (int i = 0; i < 50; ++i) REQUIRE(echoes(remote.fd));
        promotions += info(remote.fd).send_path != "kernel" ? 1 : 0;
        must(seteuid(geteuid()), "seteuid");
    }
    REQUIRE(promotions < 20);
}

}  // namespace rs::test
