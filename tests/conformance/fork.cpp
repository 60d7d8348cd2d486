// fork and descriptor passing: one socket, several processes.
#include <dlfcn.h>
#include <link.h>
#include <sys/wait.h>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// Serves one connection on its lane.
void serve(Fd fd) {
    follow_promotion(fd);
    echo(fd);
}

// Uses one connection on its lane, to the end.
bool is_served(const Address& address) {
    const Fd fd = dial(address);
    lead_promotion(fd);
    return echoes(fd) && shutdown(fd, SHUT_WR) == 0 && try_recv(fd) == 0;
}

}  // namespace

TEST_CASE("a forking server serves two clients at once, and outlives its parent", "[fork][field]") {
    Listener listener;
    Child server([&] {
        for (;;) {
            Fd accepted = listener.accept();
            if (fork() != 0) continue;
            listener.fd.close();
            serve(std::move(accepted));
            return;
        }
    });
    const Fd clients[] = {dial(listener.address), dial(listener.address)};
    for (const Fd& client : clients) lead_promotion(client);
    REQUIRE(is_served(listener.address));
    server.kill();
    for (const Fd& client : clients) {
        REQUIRE(echoes(client));
        REQUIRE(shutdown(client, SHUT_WR) == 0);
        REQUIRE(try_recv(client) == 0);
    }
}

TEST_CASE("either worker of a daemon accepts and serves", "[fork][field]") {
    const Listener listener;
    const Gate second_worker;
    Child starter([&] {
        if (fork() != 0) return;
        for (const bool second : {false, true}) {
            if (fork() != 0) continue;
            if (second) second_worker.wait();
            const Epoll set;
            set.add(listener.fd, EPOLLIN | EPOLLEXCLUSIVE);
            REQUIRE(set.wait_for(listener.fd) == EPOLLIN);
            serve(listener.accept());
            return;
        }
    });
    REQUIRE(starter.wait() == 0);
    REQUIRE(is_served(listener.address));
    second_worker.open();
    REQUIRE(is_served(listener.address));
}

TEST_CASE("a child that leaves the socket alone does not disturb it", "[fork][field]") {
    const Pair p;
    const Listener listener;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    put(p.a, "unread");
    const std::function<void()> children[] = {
        [] {},
        [] { _exit(0); },
        [&] { close(p.a), close(p.b), close(set.fd); },
        [] { closefrom(3), execl("/bin/true", "true", nullptr); },
        [] { const Pair own; },
    };
    for (const auto& body : children) REQUIRE(Child(body).wait() == 0);
    Child(sleep_forever).kill();
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    REQUIRE(take(p.b, 6) == "unread");
    REQUIRE(talks(p.a, p.b));
    const Fd client = dial(listener.address);
    REQUIRE(talks(client, listener.accept()));
}

TEST_CASE("a child goes on where its parent stopped, and the parent after it", "[fork]") {
    Remote remote([](int fd) {
        REQUIRE(take(fd, 2) == "ab");
        put(fd, "1");
        Child child([&] {
            REQUIRE(take(fd, 2) == "cd");
            put(fd, "2");
        });
        REQUIRE(child.wait() == 0);
        REQUIRE(take(fd, 2) == "ef");
        put(fd, "3");
    });
    put(remote.fd, "abcdef");
    REQUIRE(take_to_end(remote.fd) == "123");
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("a child goes on with a long stream whose first byte came by lane", "[fork]") {
    if (lane_expected()) restart_with({"RS_REQUIRE=1"});
    constexpr std::size_t before_fork = 9 << 20;
    const Listener listener;
    Child sender([&] {
        const Fd fd = listener.accept();
        put_pattern(fd, before_fork + 1000);
        REQUIRE(take(fd, 1) == "x");
    });
    const Fd fd = dial(listener.address);
    take_pattern(fd, before_fork);
    REQUIRE((info(fd).lane_received != 0) == lane_expected());
    REQUIRE(Child([&] { take_pattern(fd, 1000, before_fork); }).wait() == 0);
    put(fd, "x");
    REQUIRE(try_recv(fd) == 0);
    REQUIRE(sender.wait() == 0);
}

TEST_CASE("a required lane waits for the parent that accepted the connection to close it",
          "[fork]") {
    if (lane_expected()) restart_with({"RS_REQUIRE=1"});
    const Listener listener;
    Child client([&] {
        const Fd fd = dial(listener.address);
        put(fd, "request");
        REQUIRE(take(fd, 5) == "reply");
        REQUIRE((info(fd).lane_received != 0) == lane_expected());
    });
    Fd fd = listener.accept();
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    Child worker([&] {
        REQUIRE(take(fd, 7) == "request");
        put(fd, "reply");
        REQUIRE(try_recv(fd) == 0);
    });
    sleep_ms(50);
    fd.close();
    REQUIRE(client.wait() == 0);
    REQUIRE(worker.wait() == 0);
}

TEST_CASE("a child that shares the descriptors and not the memory may use a connection", "[fork]") {
    const bool by_syscall = GENERATE(false, true);
    // The process has no lanes afterwards.
    REQUIRE(Child([by_syscall] {
                Pair p(Start::leaves_lane);
                put(p.a, "unread ");
                const auto body = [](void* pair) {
                    const int fd = static_cast<Pair*>(pair)->a;
                    const bool works = write(fd, "child ", 6) == 6 && close(dup(fd)) == 0 &&
                                       close(socket(AF_INET, SOCK_STREAM, 0)) == 0 &&
                                       unshare(CLONE_FILES) == 0 && close(fd) == 0;
                    return works ? 0 : 1;
                };
                std::vector<char> stack(1 << 20);
                constexpr int flags = CLONE_FILES | SIGCHLD;
                const auto child = static_cast<pid_t>(
                    by_syscall ? syscall(SYS_clone, flags, 0, 0, 0, 0)
                               : clone(body, stack.data() + stack.size(), flags, &p));
                if (child == 0) _exit(body(&p));
                REQUIRE(Child(child).wait() == 0);
                put(p.a, "parent");
                REQUIRE(take(p.b, 19) == "unread child parent");
            }).wait() == 0);
}

TEST_CASE("a child keeps the connection when its parent closes or exits", "[fork]") {
    const int way = GENERATE(0, 1, 2);
    const Gate parent_gone;
    Remote remote([&](int fd) {
        REQUIRE(take(fd, 2) == "ab");
        put(fd, "parent ");
        if (way == 2) {
            REQUIRE(daemon(1, 1) == 0);
        } else if (fork() != 0) {
            if (way == 0) close(fd);
            return;
        }
        parent_gone.wait();
        put(fd, "child " + take(fd, 4));
    });
    put(remote.fd, "abcd");
    REQUIRE(take(remote.fd, 7) == "parent ");
    REQUIRE(remote.child.wait() == 0);
    REQUIRE(quiet(remote.fd));
    parent_gone.open();
    put(remote.fd, "ef");
    REQUIRE(take_to_end(remote.fd) == "child cdef");
}

TEST_CASE("EOF waits for the child's copy", "[fork]") {
    Pair p;
    Child holder(sleep_forever);
    put(p.a, "last");
    p.a.close();
    REQUIRE(take(p.b, 4) == "last");
    REQUIRE(quiet(p.b));
    holder.kill();
    REQUIRE(try_recv(p.b) == 0);
}

TEST_CASE("one process reads while another writes", "[fork][field]") {
    constexpr std::size_t size = 3 << 20;
    Remote remote([](int fd) {
        Child writer([&] { put_pattern(fd, size); });
        take_pattern(fd, size);
        REQUIRE(writer.wait() == 0);
    });
    Background writer([&] {
        put_pattern(remote.fd, size);
        return 0;
    });
    REQUIRE(take_pattern_to_end(remote.fd).offset == size);
    REQUIRE(writer.get() == 0);
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("a child writes while its parent is blocked in recv", "[fork]") {
    const Pair p(Start::leaves_lane);
    Background reader([&] { return try_recv(p.a); });
    REQUIRE(reader.blocked());
    REQUIRE(Child([&] { put(p.a, "child"); }).wait() == 0);
    REQUIRE(take(p.b, 5) == "child");
    put(p.b, "x");
    REQUIRE(reader.get() == 1);
}

TEST_CASE("a child's poll and shutdown act on the shared socket", "[fork]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "unread");
    put(p.b, "last");
    Child child([&] {
        REQUIRE(await(p.b, POLLIN) == POLLIN);
        await_queued(p.b, 6);
        REQUIRE(shutdown(p.b, SHUT_WR) == 0);
    });
    REQUIRE(child.wait() == 0);
    REQUIRE(take_to_end(p.a) == "last");
    REQUIRE(try_send(p.b) == -EPIPE);
    REQUIRE(take(p.b, 6) == "unread");
}

TEST_CASE("a child's change of blocking mode reaches its parent", "[fork]") {
    const Pair p(Start::leaves_lane);
    REQUIRE(Child([&] { set_nonblocking(p.b); }).wait() == 0);
    REQUIRE(try_recv(p.b) == -EAGAIN);
}

TEST_CASE("fork is safe while other threads are busy on sockets", "[fork]") {
    const Pair p;
    Background server([&] {
        echo(p.b);
        return 0;
    });
    const Pipe stop;
    Background client([&] {
        while (events_now(stop.out, POLLIN) == 0) expect(echoes(p.a), "an echo");
        return shutdown(p.a, SHUT_WR);
    });
    for (int i = 0; i < 10; ++i) {
        Child child([] {
            const Pair own(Start::unpromoted);
            REQUIRE(talks(own.a, own.b));
        });
        REQUIRE(child.wait() == 0);
    }
    REQUIRE(write(stop.in, "x", 1) == 1);
    REQUIRE(client.get() + server.get() == 0);
}

TEST_CASE("a child that was forked during another thread's dlclose has connections", "[fork]") {
    const Listener listener;
    auto& loader = *static_cast<r_debug*>(dlsym(RTLD_DEFAULT, "_r_debug"));
    loader.r_state = r_debug::RT_DELETE;
    Child child([&] { echo(dial(listener.address)); });
    loader.r_state = r_debug::RT_CONSISTENT;
    Fd fd = listener.accept();
    // For as long as a search takes to begin.
    for (int round = 0; round < 100; ++round, sleep_ms(5)) REQUIRE(echoes(fd));
    fd.close();
    REQUIRE(child.wait() == 0);
}

TEST_CASE("a connection passed in mid-stream goes on in the receiver", "[fork]") {
    const UnixPair channel;
    Child receiver([&] {
        const Fd fd = receive_descriptor(channel.b);
        REQUIRE(take(fd, 4) == "cdef");
        echo(fd);
    });
    Pair p;
    put(p.a, "abcdef");
    REQUIRE(take(p.b, 2) == "ab");
    put(p.b, "sender ");
    send_descriptor(channel.a, p.b);
    p.b.close();
    REQUIRE(take(p.a, 7) == "sender ");
    for (int i = 0; i < 20; ++i) REQUIRE(echoes(p.a));
    p.a.close();
    REQUIRE(receiver.wait() == 0);
}

TEST_CASE("a connection passed with a full lane loses nothing", "[fork]") {
    Pair p;
    const UnixPair channel;
    const std::size_t inward = fill(p.a);
    const std::size_t outward = fill(p.b);
    send_descriptor(channel.a, p.b);
    p.b.close();
    const Fd moved = receive_descriptor(channel.b);
    take_pattern(moved, inward);
    take_pattern(p.a, outward);
    REQUIRE(talks(p.a, moved));
}

TEST_CASE("closing a connection that was passed on, with unread bytes, resets nothing", "[fork]") {
    Remote remote([](int fd) {
        put(fd, "unread");
        raise(SIGSTOP);
        REQUIRE(try_recv(fd) == 0);
    });
    REQUIRE(waitpid(remote.child.pid(), nullptr, WUNTRACED) == remote.child.pid());
    const UnixPair channel;
    // On iWARP, nothing tells a stopped peer from one that is out of reach.
    if (expected_path() == "iwarp") remote.child.resume();
    send_descriptor(channel.a, remote.fd);
    remote.fd.close();
    Fd moved = receive_descriptor(channel.b);
    remote.child.resume();
    REQUIRE(take(moved, 6) == "unread");
    moved.close();
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("a connection passed after its peer has ended keeps the last bytes", "[fork]") {
    const bool killed = GENERATE(false, true);
    Remote remote([&](int fd) {
        put_pattern(fd, 50'000);
        if (killed) sleep_forever();
    });
    await_queued(remote.fd, 50'000);
    if (killed) kill(remote.child.pid(), SIGKILL);
    remote.child.wait();
    const UnixPair channel;
    send_descriptor(channel.a, remote.fd);
    remote.fd.close();
    const Ending end = take_pattern_to_end(receive_descriptor(channel.b));
    if (killed && result_of_death() != 0) {
        // Nobody is left to send them again, so the loss must at least be loud.
        REQUIRE(end.result == -ECONNRESET);
    } else {
        REQUIRE(end.offset == 50'000);
        REQUIRE(end.result == 0);
    }
}

TEST_CASE("a passed listener and a freshly passed connection serve", "[fork]") {
    const UnixPair channel;
    Child worker([&] {
        const Fd listening = receive_descriptor(channel.b);
        echo(Fd(accept(listening, nullptr, nullptr)));
        put(channel.b, "r");
        echo(receive_descriptor(channel.b));
    });
    const Listener listener;
    send_descriptor(channel.a, listener.fd);
    REQUIRE(echoes(dial(listener.address)));
    take(channel.a, 1);
    Fd client = dial(listener.address);
    send_descriptor(channel.a, listener.accept());
    for (int i = 0; i < 20; ++i) REQUIRE(echoes(client));
    client.close();
    REQUIRE(worker.wait() == 0);
}

TEST_CASE("the program sees no child that it did not start", "[fork]") {
    catch_signal(SIGCHLD);
    Pair p;
    put(p.a, "unread");
    p.a.close();
    REQUIRE(take_to_end(p.b) == "unread");
    REQUIRE(result(waitpid(-1, nullptr, WNOHANG | __WALL)) == -ECHILD);
    REQUIRE(signals_caught() == 0);
}

}  // namespace rs::test
