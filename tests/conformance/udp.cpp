// UDP: what a program sees of its datagrams, whichever path they take.
#include "tests/conformance/udp.hpp"

#include <spawn.h>
#include <sys/uio.h>

#include <set>

namespace rs::test {
namespace {

// Starts datagram-program on `fd`: by exec, or by a spawn that copies it though it is
// close-on-exec.
pid_t start_reader(int fd, bool spawns, std::string initials = "abcdefghij") {
    constexpr int copy = 100;
    std::string path = helper("datagram-program");
    std::string number = std::to_string(spawns ? copy : fd);
    char* const words[] = {path.data(), number.data(), initials.data(), nullptr};
    if (!spawns) must(execv(words[0], words), "execv");
    must(fcntl(fd, F_SETFD, FD_CLOEXEC), "fcntl");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fd, copy);
    pid_t child = 0;
    REQUIRE(posix_spawn(&child, words[0], &actions, nullptr, words, environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    return child;
}

}  // namespace

TEST_CASE("datagrams keep their boundaries and their source", "[udp]") {
    const std::string host = GENERATE(host4(), host6());
    const UdpPair p(host);
    // The larger ones are above every MTU.
    for (const std::size_t size : {0, 1, 64, 1008, 1009, 4080, 4081, 9000, 65507}) {
        std::string text(size, 'a');
        for (std::size_t i = 0; i < size; ++i) text[i] = static_cast<char>(i * 7 + size);
        REQUIRE(send_to(p.a, p.to_b, text) == static_cast<long>(size));
        Address source;
        REQUIRE((receive(p.b, &source) == text));
        REQUIRE(source.text() == p.to_a.text());
        REQUIRE(source.length == p.to_a.length);
    }
    REQUIRE(try_recv(p.b, MSG_DONTWAIT) == -EAGAIN);
    REQUIRE(send_to(p.a, p.to_b, std::string(65536, 'x')) == -EMSGSIZE);
    REQUIRE(try_send(p.a) == -EDESTADDRREQ);
    p.promote();
}

TEST_CASE("a wildcard IPv6 socket sees an IPv4 source as v4-mapped", "[udp]") {
    const UdpPair p("::", "::ffff:" + host4());
    send_to(p.a, p.to_b, "hello");
    Address source;
    REQUIRE(receive(p.b, &source) == "hello");
    REQUIRE(source.family() == AF_INET6);
    REQUIRE(source.text() == p.to_a.text());
}

TEST_CASE("a reader that never answers or asks for the source gets every datagram", "[udp]") {
    const Fd reader = udp_socket(Address("0.0.0.0"));
    const Fd writer(must(socket(AF_INET, SOCK_DGRAM, 0), "socket"));
    const Address name(host4(), Address::local(reader).port());
    REQUIRE(eventually([&] {
        send_to(writer, name, "abc");
        expect(try_recv(reader) == 3, "a datagram was changed");
        return !lane_expected() || info(reader).lane_received != 0;
    }));
    REQUIRE(eventually([&] { return goes_by_ud(writer, reader, name) == lane_expected(); }));
}

TEST_CASE("a short buffer truncates a datagram, and a peek leaves it", "[udp]") {
    const UdpPair p;
    char buffer[8] = {};
    send_to(p.a, p.to_b, "0123456789");
    await(p.b, POLLIN);
    send_to(p.a, p.to_b, "next");
    REQUIRE(ioctl_value(p.b, FIONREAD) == 10);
    REQUIRE(recv(p.b, buffer, 4, MSG_PEEK) == 4);
    REQUIRE(recv(p.b, nullptr, 0, MSG_PEEK | MSG_TRUNC) == 10);

    iovec pieces[] = {{buffer, 2}, {nullptr, 0}, {buffer + 2, 3}};
    char name[4];
    char control[64];
    msghdr message{name, sizeof name, pieces, 3, control, sizeof control, 0};
    REQUIRE(recvmsg(p.b, &message, MSG_WAITALL) == 5);
    REQUIRE(std::string(buffer) == "01234");
    REQUIRE(message.msg_flags == MSG_TRUNC);
    REQUIRE(message.msg_namelen == sizeof(sockaddr_in));
    REQUIRE(message.msg_controllen == 0);
    REQUIRE(recv(p.b, buffer, 1, MSG_TRUNC) == 4);
    REQUIRE(ioctl_value(p.b, FIONREAD) == 0);

    send_to(p.a, p.to_b, "");
    REQUIRE(await(p.b, POLLIN) == POLLIN);
    REQUIRE(ioctl_value(p.b, FIONREAD) == 0);
    REQUIRE(try_recv(p.b) == 0);
    REQUIRE(quiet(p.b));
}

TEST_CASE("every call sends and receives one datagram", "[udp]") {
    const UdpPair p;
    p.connect_both();
    char text[] = "abcd";
    char buffer[3][8] = {};
    iovec out[] = {{text, 1}, {text + 1, 3}};
    REQUIRE(write(p.a, text, 2) == 2);
    REQUIRE(read(p.b, buffer, 8) == 2);
    REQUIRE(writev(p.a, out, 2) == 4);
    iovec in[] = {{buffer[0], 8}, {buffer[1], 8}, {buffer[2], 8}};
    REQUIRE(readv(p.b, in, 3) == 4);
    REQUIRE(send(p.a, "12", 2, MSG_MORE) == 2);
    REQUIRE(send(p.a, "34", 2, 0) == 2);
    REQUIRE(receive(p.b) == "1234");
    REQUIRE(result(send(p.a, "1", 1, MSG_OOB)) == -EOPNOTSUPP);

    mmsghdr sends[] = {{message_of(out, 2), 0}, {message_of(out, 1), 0}};
    REQUIRE(sendmmsg(p.a, sends, 2, 0) == 2);
    mmsghdr receives[] = {{message_of(in, 1), 0}, {message_of(in + 1, 1), 0}};
    REQUIRE(recvmmsg(p.b, receives, 2, 0, nullptr) == 2);
    REQUIRE(std::set{receives[0].msg_len, receives[1].msg_len} == std::set{1U, 4U});
    REQUIRE(write(p.a, text, 3) == 3);
    REQUIRE(recvmmsg(p.b, receives, 2, MSG_WAITFORONE, nullptr) == 1);
    REQUIRE(result(recvmmsg(p.b, receives, 2, MSG_DONTWAIT, nullptr)) == -EAGAIN);

    // read() of nothing takes no datagram, and recv() of nothing takes one.
    REQUIRE(write(p.a, text, 3) == 3);
    await(p.b, POLLIN);
    REQUIRE(read(p.b, buffer, 0) == 0);
    REQUIRE(recv(p.b, buffer, 0, MSG_DONTWAIT) == 0);
    REQUIRE(quiet(p.b));
}

TEST_CASE("a burst that the kernel would queue is not lost", "[udp]") {
    const UdpPair p;
    std::set<std::string> sent;
    std::set<std::string> received;
    for (int i = 0; i < 200; ++i) send_to(p.a, p.to_b, *sent.insert(std::to_string(i)).first);
    for (int i = 0; i < 200; ++i) received.insert(receive(p.b));
    REQUIRE((received == sent));
}

TEST_CASE("a connected socket hears only its peer, until it disconnects", "[udp]") {
    const UdpPair p;
    const Fd other = udp_socket(Address(host4()));
    const Address to_other = Address::local(other);
    send_to(p.a, p.to_b, "before");
    await(p.b, POLLIN);
    must(connect(p.b, to_other.get(), to_other.length), "connect");
    REQUIRE(receive(p.b) == "before");
    send_to(p.a, p.to_b, "filtered");
    REQUIRE(quiet(p.b));
    send_to(other, p.to_b, "peer");
    REQUIRE(receive(p.b) == "peer");

    const sockaddr none{AF_UNSPEC, {}};
    must(connect(p.b, &none, sizeof none), "connect");
    REQUIRE(try_send(p.b) == -EDESTADDRREQ);
}

TEST_CASE("a closed port refuses a connected socket, and can be bound again", "[udp]") {
    UdpPair p;
    p.connect_both();
    p.b.close();
    REQUIRE(eventually([&] { return try_send(p.a) == -ECONNREFUSED; }));
    REQUIRE(try_send(p.a) == 1);
    REQUIRE(await(p.a, POLLIN) == POLLERR);
    REQUIRE(try_recv(p.a) == -ECONNREFUSED);
    REQUIRE(option(p.a, SOL_SOCKET, SO_ERROR) == 0);

    p.b = udp_socket(p.to_b);
    p.promote();
}

TEST_CASE("an error that ends a batch of datagrams is left for the next call", "[udp]") {
    const std::string next = GENERATE("poll and recv", "send", "SO_ERROR");
    UdpPair p;
    p.connect_both();
    char bytes[2][8];
    iovec vectors[] = {{bytes[0], 8}, {bytes[1], 8}};
    mmsghdr batch[] = {{message_of(vectors, 1), 0}, {message_of(vectors + 1, 1), 0}};
    REQUIRE(try_send(p.b) == 1);
    await(p.a, POLLIN);
    Background reader([&] { return result(recvmmsg(p.a, batch, 2, 0, nullptr)); });
    REQUIRE(reader.blocked());
    p.b.close();
    // It is above every MTU, and so meets the closed port.
    REQUIRE(send(p.a, std::string(9000, 'x').data(), 9000, 0) == 9000);
    REQUIRE(reader.get() == 1);
    if (next == "poll and recv") {
        REQUIRE(await(p.a, POLLIN) == POLLERR);
        REQUIRE(try_recv(p.a, MSG_DONTWAIT) == -ECONNREFUSED);
    } else if (next == "send") {
        REQUIRE(try_send(p.a) == -ECONNREFUSED);
    } else {
        REQUIRE(option(p.a, SOL_SOCKET, SO_ERROR) == ECONNREFUSED);
    }
    REQUIRE(try_recv(p.a, MSG_DONTWAIT) == -EAGAIN);
}

TEST_CASE("poll and epoll report datagrams", "[udp]") {
    const UdpPair p;
    const Epoll level;
    const Epoll edge;
    level.add(p.b, EPOLLIN);
    edge.add(p.b, EPOLLIN | EPOLLET);
    REQUIRE(events_now(p.b) == POLLOUT);
    for (const std::size_t size : {1, 9000, 1}) {
        Background waiter([&] { return edge.wait_for(p.b); });
        REQUIRE(waiter.blocked());
        send_to(p.a, p.to_b, std::string(size, 'x'));
        REQUIRE(waiter.get() == EPOLLIN);
        REQUIRE(edge.quiet());
        REQUIRE(level.wait_for(p.b) == EPOLLIN);
        REQUIRE(level.wait_for(p.b) == EPOLLIN);
        REQUIRE(events_now(p.b) == (POLLIN | POLLOUT));
        REQUIRE(receive(p.b).size() == size);
        REQUIRE(level.quiet());
    }
    p.promote();
}

TEST_CASE("a blocked receive ends with a datagram, a signal, its time-out or shutdown", "[udp]") {
    const UdpPair p;
    const auto reader = [&p] { return try_recv(p.b); };
    const Fd stranger = udp_socket(Address(host4()));
    for (const int sender : {int{p.a}, int{stranger}}) {
        Background woken(reader);
        REQUIRE(woken.blocked());
        send_to(sender, p.to_b, "abc");
        REQUIRE(woken.get() == 3);
    }
    catch_signal(SIGUSR1);
    Background interrupted(reader);
    REQUIRE(interrupted.blocked());
    interrupted.signal(SIGUSR1);
    REQUIRE(interrupted.get() == -EINTR);

    set_timeout(p.b, SO_RCVTIMEO, 30);
    REQUIRE(try_recv(p.b) == -EAGAIN);
    const timeval negative{-1, 0};
    REQUIRE(setsockopt(p.b, SOL_SOCKET, SO_RCVTIMEO, &negative, sizeof negative) == 0);
    REQUIRE(try_recv(p.b) == -EAGAIN);
    set_timeout(p.b, SO_RCVTIMEO, 0);

    Background shut(reader);
    REQUIRE(shut.blocked());
    REQUIRE(result(shutdown(p.b, SHUT_RDWR)) == -ENOTCONN);
    REQUIRE(shut.get() == 0);
    REQUIRE(try_recv(p.b, MSG_DONTWAIT) == -EAGAIN);
    REQUIRE(send_to(p.b, p.to_a, "x", MSG_NOSIGNAL) == -EPIPE);
}

TEST_CASE("ancillary data that is asked for later is delivered", "[udp]") {
    const UdpPair p;
    set_option(p.b, IPPROTO_IP, IP_PKTINFO, 1);
    REQUIRE(eventually([&] { return !goes_by_ud(p.a, p.b, p.to_b); }));
    send_to(p.a, p.to_b, "x");
    alignas(cmsghdr) char control[64];
    msghdr message{nullptr, 0, nullptr, 0, control, sizeof control, 0};
    REQUIRE(recvmsg(p.b, &message, 0) == 0);
    REQUIRE(message.msg_controllen == CMSG_SPACE(sizeof(in_pktinfo)));
    if (lane_expected()) REQUIRE(info(p.b).reason == "socket_option");
}

TEST_CASE("datagrams that are queued outlast a return to the kernel", "[udp]") {
    const UdpPair p;
    send_to(p.a, p.to_b, "queued");
    await(p.b, POLLIN);
    Background reader([&p] { return try_recv(p.a); });
    REQUIRE(reader.blocked());
    request_return(p.a);
    request_return(p.b);
    sleep_ms(200);
    REQUIRE(receive(p.b) == "queued");
    send_to(p.b, p.to_a, "wake");
    REQUIRE(reader.get() == 4);
    p.promote();
}

TEST_CASE("a forked child may use a datagram socket, or leave it alone", "[udp]") {
    const UdpPair p;
    REQUIRE(Child([] {}).wait() == 0);
    p.promote();

    const Gate started;
    Child child([&] {
        REQUIRE(try_recv(p.b, MSG_DONTWAIT) == -EAGAIN);
        started.open();
        send_to(p.b, p.to_a, receive(p.b) + " and back");
    });
    started.wait();
    send_to(p.a, p.to_b, "there");
    REQUIRE(receive(p.a) == "there and back");
    REQUIRE(child.wait() == 0);
    send_to(p.a, p.to_b, "parent");
    REQUIRE(receive(p.b) == "parent");
}

TEST_CASE("a datagram socket works where it has been passed to", "[udp]") {
    UdpPair p;
    const UnixPair channel;
    send_to(p.a, p.to_b, "queued");
    send_descriptor(channel.a, p.b);
    p.b.close();
    const Fd passed = receive_descriptor(channel.b);
    REQUIRE(receive(passed) == "queued");
    send_to(p.a, p.to_b, "passed");
    REQUIRE(receive(passed) == "passed");
}

TEST_CASE("queued datagrams reach a forked child, also when their sender has closed", "[udp]") {
    for (const bool sender_closes : {false, true}) {
        UdpPair p;
        // Too large for UD. The next ones then need no probe among them.
        send_to(p.a, p.to_b, std::string(5000, 'x'));
        REQUIRE(receive(p.b).size() == 5000);
        for (int i = 0; i < 10; ++i) send_to(p.a, p.to_b, std::to_string(i));
        if (sender_closes) p.a.close();
        Child child([&] {
            for (int i = 0; i < 10; ++i) REQUIRE(receive(p.b) == std::to_string(i));
        });
        REQUIRE(child.wait() == 0);
        REQUIRE(try_recv(p.b, MSG_DONTWAIT) == -EAGAIN);
    }
}

TEST_CASE("queued datagrams reach the next holder in order, whatever their sender does", "[udp]") {
    const std::string sender_is = GENERATE("idle", "closed", "killed", "stopped");
    const std::string heir_is = GENERATE("a child", "an orphan", "a program", "spawned", "blind");
    CAPTURE(sender_is, heir_is);
    // One is too large for UD, and takes those before it into the kernel's queue.
    const auto text = [](char i) { return std::string(i == 6 ? 5000 : 1, 'a' + i); };
    Fd server = udp_socket(Address(host4()));
    const Address name = Address::local(server);
    const UnixPair verdicts;
    Child sender([&] {
        server.close();
        const Fd client = udp_socket(Address(host4()));
        // A fence that the machine holds up keeps no order, and the batch is then sent again.
        for (bool in_time = false; !in_time;) {
            REQUIRE(eventually([&] {
                const std::uint64_t before = lane_expected() ? info(client).lane_sent : 0;
                send_to(client, name, "hello");
                return receive(client) == "hello" &&
                       (!lane_expected() || info(client).lane_sent > before);
            }));
            send_to(client, name, std::string(5000, 'x'));
            receive(client);
            const std::int64_t start = now_ms();
            for (char i = 0; i < 10; ++i) send_to(client, name, text(i));
            in_time = now_ms() - start < 50;
            put(verdicts.a, in_time ? "y" : "n");
            if (!in_time) take(verdicts.a, 1);
        }
        if (sender_is != "closed") sleep_forever();
    });
    for (Address source;; put(verdicts.b, ".")) {
        for (std::string got; got.size() != 5000;)
            send_to(server, source, got = receive(server, &source));
        if (take(verdicts.b, 1) == "y") break;
        for (int i = 0; i < 10; ++i) receive(server);
    }
    await(server, POLLIN);
    sleep_ms(100);  // a killed sender's device drops what it has not yet sent
    if (sender_is == "closed") REQUIRE(sender.wait() == 0);
    if (sender_is == "killed") sender.kill();
    if (sender_is == "stopped") sender.stop();

    // A program without the library needs the sender's help for the last three.
    const bool loses_some = heir_is == "blind" && (sender_is == "killed" || sender_is == "stopped");
    const Gate go;
    const auto read_all = [&] {
        go.wait();
        if (heir_is == "a program") _exit(start_reader(server, false));
        if (heir_is == "blind") {
            unsetenv("LD_PRELOAD");
            _exit(start_reader(server, false, loses_some ? "abcdefg" : "abcdefghij"));
        }
        for (char i = 0; i < 10; ++i) {
            CAPTURE(i);
            REQUIRE(receive(server) == text(i));
        }
    };
    Child heir = heir_is == "spawned" ? Child(start_reader(server, true)) : Child(read_all);
    if (heir_is == "an orphan") server.close();
    go.open();
    REQUIRE(heir.wait() == 0);
    if (heir_is == "an orphan" || loses_some) return;
    if (sender_is == "stopped") {
        sender.resume();
        sleep_ms(100);
    }
    REQUIRE(try_recv(server, MSG_DONTWAIT) == -EAGAIN);
}

TEST_CASE("a datagram sent just before exit arrives", "[udp]") {
    const Fd server = udp_socket(Address(host4()));
    const Address name = Address::local(server);
    Child child([&] {
        const Fd client = udp_socket(Address(host4()));
        REQUIRE(eventually([&] {
            send_to(client, name, "hello");
            return receive(client) == "hello" && (!lane_expected() || info(client).lane_sent != 0);
        }));
        send_to(client, name, "last");
        _exit(0);
    });
    Address source;
    for (std::string text; (text = receive(server, &source)) != "last";)
        send_to(server, source, text);
    REQUIRE(child.wait() == 0);
}

TEST_CASE("busy datagram sockets on loopback cost no thread", "[library][one-host]") {
    const std::size_t threads = thread_count();
    const Fd a = udp_socket(Address("127.0.0.1"));
    const Fd b = udp_socket(Address("127.0.0.1"));
    for (int i = 0; i < 1100; ++i) REQUIRE(!goes_by_ud(a, b, Address::local(b)));
    REQUIRE(info(a).reason == "same_host");
    REQUIRE(thread_count() == threads);
}

}  // namespace rs::test
