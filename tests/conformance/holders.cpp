// A connection that another program has held is promoted once it has a single holder, and no
// sooner.
#include <spawn.h>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// Enough traffic for several searches, which must all come to nothing.
bool stays_on_kernel(int a, int b) {
    for (int i = 0; i < 300; ++i) {
        expect(talks(a, b), "an exchange");
        if (i % 10 == 0) sleep_ms(2);
        if (info(a).send_path != "kernel" && i > 100) return false;
    }
    return info(a).receive_path == "kernel";
}

// `script` runs without the library, and finds the descriptors as $1 and $2.
Child start_shell(std::string script, int first, int second = -1) {
    std::string shell = "/bin/bash";
    std::string option = "-c";
    std::string numbers[] = {std::to_string(first), std::to_string(second)};
    char* argv[] = {shell.data(),      option.data(),     script.data(), shell.data(),
                    numbers[0].data(), numbers[1].data(), nullptr};
    char* empty[] = {nullptr};
    pid_t pid = 0;
    expect(posix_spawn(&pid, argv[0], nullptr, nullptr, argv, empty) == 0, "a spawn");
    return Child(pid);
}

void inherit_only(int fd, int other) {
    must(fcntl(fd, F_SETFD, 0), "fcntl");
    must(fcntl(other, F_SETFD, FD_CLOEXEC), "fcntl");
}

void lend_to_late_writer(bool orphan) {
    const Pair p(Start::leaves_lane);
    const UnixPair cue;
    inherit_only(p.a, p.b);
    inherit_only(cue.a, cue.b);
    const std::string script = "{ read -u $2; printf late >&$1; }";
    Child child = start_shell(orphan ? script + " &" : script, p.a, cue.a);
    if (orphan) REQUIRE(child.wait() == 0);
    REQUIRE(stays_on_kernel(p.a, p.b));
    put(p.a, "not too ");
    put(cue.b, "\n");
    REQUIRE(take(p.b, 12) == "not too late");
}

Fd pass(const UnixPair& channel, int fd) {
    send_descriptor(channel.a, fd);
    return receive_descriptor(channel.b);
}

}  // namespace

TEST_CASE("a connection is promoted again once the program that inherited it has ended",
          "[holders]") {
    const Pair p(GENERATE(Start::unpromoted, Start::leaves_lane));
    inherit_only(p.a, p.b);
    for (int round = 0; round < 2; ++round) {
        put(p.a, "one,");
        REQUIRE(start_shell("printf two >&$1", p.a).wait() == 0);
        REQUIRE(take(p.b, 7) == "one,two");
        promote(p.a, p.b);
    }
}

TEST_CASE("a program that has closed an inherited connection does not hold it back", "[holders]") {
    const Pair p(Start::leaves_lane);
    const Child child = start_shell(R"(eval "exec $1>&- $2>&-"; exec /bin/sleep 100)", p.a, p.b);
    // Each search that a slow shell still holds back doubles the wait for the next.
    const std::string name = "/proc/" + std::to_string(child.pid()) + "/comm";
    REQUIRE(eventually([&] { return read_file(name) == "sleep\n"; }));
    promote(p.a, p.b);
}

TEST_CASE("an inherited connection stays on the kernel while a child or an orphan has it",
          "[holders]") {
    lend_to_late_writer(GENERATE(false, true));
}

TEST_CASE("an orphan is found in a time namespace too", "[holders][one-host]") {
    advance_clock_of_children(1000);
    REQUIRE(Child([] { lend_to_late_writer(true); }).wait() == 0);
}

TEST_CASE("an inherited epoll set has lanes again once the program has closed it", "[holders]") {
    const Epoll set;
    REQUIRE(fcntl(set.fd, F_SETFD, 0) == 0);
    const bool keeps = GENERATE(false, true);
    const UnixPair cue;
    inherit_only(cue.a, cue.b);
    const std::string script =
        std::string(keeps ? "" : R"(eval "exec $1>&-"; )") + "printf x >&$2; exec /bin/sleep 100";
    Child child;
    SECTION("by posix_spawn") {
        child = start_shell(script, set.fd, cue.a);
    }
    SECTION("by fork and exec") {
        child = Child([&] {
            execl("/bin/bash", "bash", "-c", script.c_str(), "bash", std::to_string(set.fd).c_str(),
                  std::to_string(cue.a).c_str(), nullptr);
        });
    }
    REQUIRE(take(cue.b, 1) == "x");
    const Pair p(Start::unpromoted);
    set.add(p.a, EPOLLIN);
    if (keeps) {
        REQUIRE(stays_on_kernel(p.a, p.b));
    } else {
        promote(p.a, p.b);
    }
    put(p.b, "x");
    REQUIRE((set.wait_for(p.a) == EPOLLIN && take(p.a, 1) == "x"));
    if (!keeps) return;

    child.kill();
    if (lane_expected()) sleep_ms(1100);
    const Pair later(Start::unpromoted);
    set.add(later.a, EPOLLIN);
    promote(later.a, later.b);
    for (const Pair* pair : {&p, &later}) {
        put(pair->b, "x");
        REQUIRE((set.wait_for(pair->a) == EPOLLIN && take(pair->a, 1) == "x"));
    }
}

TEST_CASE("a connection that a spawn's file actions name stays on the kernel", "[holders]") {
    const Pair p(Start::leaves_lane);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    REQUIRE(posix_spawn_file_actions_adddup2(&actions, p.a, 9) == 0);
    REQUIRE(stays_on_kernel(p.a, p.b));
    posix_spawn_file_actions_destroy(&actions);
}

TEST_CASE("a connection is promoted by the process that it was passed to", "[holders]") {
    const UnixPair channel;
    Child worker([&] {
        const Fd fd = receive_descriptor(channel.b);
        REQUIRE(take(fd, 3) == "cde");
        follow_promotion(fd);
        echo(fd);
    });
    Pair p(GENERATE(Start::unpromoted, Start::leaves_lane));
    if (GENERATE(false, true)) std::swap(p.a, p.b);
    put(p.b, "abcde");
    REQUIRE(take(p.a, 2) == "ab");
    send_descriptor(channel.a, p.a);
    // A lane that is still on its way back when the giver closes keeps it on the kernel.
    REQUIRE(eventually([&] { return events_now(p.a) != 0 && info(p.a).receive_path == "kernel"; }));
    p.a.close();
    lead_promotion(p.b);
    REQUIRE(echoes(p.b));
    p.b.close();
    REQUIRE(worker.wait() == 0);
}

TEST_CASE("a passed connection is promoted once its giver has exited", "[holders]") {
    const Listener listener;
    const UnixPair courier;
    const Gate received;
    Child giver([&] {
        const UnixPair channel;
        const Fd fd = dial(listener.address);
        send_descriptor(courier.a, channel.b);
        send_descriptor(channel.a, fd);
        received.wait();
        _exit(0);
    });
    const Fd peer = listener.accept();
    const Fd fd = receive_descriptor(receive_descriptor(courier.b));
    received.open();
    REQUIRE(giver.wait() == 0);
    promote(fd, peer);
}

TEST_CASE("a passed connection stays on the kernel until its giver has closed it", "[holders]") {
    const UnixPair channel;
    Pair p(Start::unpromoted);
    Fd received = pass(channel, p.a);
    REQUIRE(stays_on_kernel(received, p.b));
    put(p.a, "giver");
    REQUIRE(take(p.b, 5) == "giver");
    p.a.close();
    promote(received, p.b);
}

TEST_CASE("a passed connection with a further holder stays on the kernel", "[holders]") {
    const UnixPair channel;
    Pair p(Start::unpromoted);
    Fd received;
    Fd further;
    Child child;
    SECTION("it is passed twice") {
        received = pass(channel, p.a);
        further = pass(channel, p.a);
    }
    SECTION("the recipient passes it on") {
        further = pass(channel, p.a);
        received = pass(channel, further);
    }
    SECTION("the recipient peeks at the message") {
        send_descriptor(channel.a, p.a);
        alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
        msghdr message{nullptr, 0, nullptr, 0, control, sizeof control, 0};
        REQUIRE(recvmsg(channel.b, &message, MSG_PEEK) == 0);
        REQUIRE(message.msg_controllen != 0);
        received = receive_descriptor(channel.b);
    }
    SECTION("the giver forks") {
        send_descriptor(channel.a, p.a);
        child = Child(sleep_forever);
        received = receive_descriptor(channel.b);
    }
    SECTION("the giver starts a program") {
        inherit_only(p.a, p.b);
        send_descriptor(channel.a, p.a);
        child = start_shell("exec /bin/sleep 100", p.a);
        received = receive_descriptor(channel.b);
    }
    p.a.close();
    REQUIRE(stays_on_kernel(received, p.b));
}

TEST_CASE("connections keep the options of a listener that was inherited", "[holders]") {
    const Fd listener(must(unseen_call(SYS_socket, AF_INET, SOCK_STREAM, 0), "socket"));
    const int name = GENERATE(SO_TIMESTAMP, SO_RCVLOWAT);
    set_option(listener, SOL_SOCKET, name, 2);
    const Address any_port(host4());
    must(bind(listener, any_port.get(), any_port.length), "bind");
    must(listen(listener, 1), "listen");
    for (int connection = 0; connection < 2; ++connection) {
        const Fd client = dial(Address::local(listener));
        const Fd server(must(accept(listener, nullptr, nullptr), "accept"));
        for (int i = 0; i < 100; ++i) {
            put(client, "ab");
            REQUIRE(take(server, 2) == "ab");
            sleep_ms(1);
        }
        put(client, "a");
        REQUIRE(kernel_received(server) + 1 >= 200);
        if (name == SO_RCVLOWAT) REQUIRE(quiet(server));
    }
}

TEST_CASE("an elder child goes on after a sparse writer has been killed", "[fork][one-host]") {
    const Listener listener;
    const Gate idle;
    const Gate killed;
    Child owner([&] {
        const Fd fd = dial(listener.address);
        const Child elder([&] {
            killed.wait();
            put(fd, "child");
        });
        lead_promotion(fd);
        // It ends just after a whole second, when the rarest look at a lane has just been.
        for (int i = 0; i < 40 || now_ms() % 1000 / 200 != 1; ++i, sleep_ms(50)) put(fd, "x");
        idle.open();
        sleep_forever();
    });
    const Fd fd = listener.accept();
    follow_promotion(fd);
    Background reader([&] { return take_to_end(fd).ends_with("xchild"); });
    idle.wait();
    sleep_ms(600);
    owner.kill();
    killed.open();
    REQUIRE(reader.get() == 1);
}

TEST_CASE("the linger that one holder sets is the socket's", "[fork][one-host]") {
    const bool aborts = GENERATE(false, true);
    const bool child_is_first = GENERATE(false, true);
    CAPTURE(aborts, child_is_first);
    Remote remote([&](int fd) {
        set_linger(fd, aborts ? 5 : 0);
        const Gate gate;
        Child worker([&] {
            gate.wait();
            events_now(fd);
        });
        const auto let_child_use_it = [&] {
            gate.open();
            REQUIRE(worker.wait() == 0);
        };
        // Until the lane is no longer looked at.
        if (child_is_first) sleep_ms(1500), let_child_use_it();
        set_linger(fd, aborts ? 0 : 5);
        if (!child_is_first) let_child_use_it();
        close(fd);
    });
    REQUIRE(remote.child.wait() == 0);
    await(remote.fd, POLLRDHUP);
    REQUIRE(try_recv(remote.fd) == (aborts ? -ECONNRESET : 0));
}

TEST_CASE("the program's locks on a socket do not meet the library's", "[fork][one-host]") {
    const bool by_fcntl = GENERATE(false, true);
    const Pair p(Start::unpromoted);
    const Gate written;
    Child elder([&] {
        written.wait();
        struct flock whole {};
        whole.l_type = F_WRLCK;
        REQUIRE((by_fcntl ? fcntl(p.a, F_SETLKW, &whole) : lockf(p.a, F_LOCK, 0)) == 0);
        put(p.a, "second");
    });
    promote(p.a, p.b);
    put(p.a, "first");
    written.open();
    REQUIRE(elder.wait() == 0);
    REQUIRE(take(p.b, 11) == "firstsecond");

    const Listener listener;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, listener.fd, 3);
    posix_spawn_file_actions_destroy(&actions);
    struct flock whole {};
    whole.l_type = F_WRLCK;
    REQUIRE(unseen_call(SYS_fcntl, listener.fd, F_SETLK, word(&whole)) == 0);
}

}  // namespace rs::test
