// A process that ends, by one thread's call, while its other threads are using its sockets.
#include <sched.h>
#include <sys/wait.h>

#include <list>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr unsigned writer_count = 3;

// One for each writer, which has a listener of its own.
struct Account {
    std::atomic<std::uint64_t> written;  // by calls that have returned, over all connections
    std::atomic<bool> used_lane;
};

void write_for_ever(const Address& server, Account& account, Random random) {
    for (;;) {
        const Fd fd(must(socket(server.family(), SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
        must(connect(fd, server.get(), server.length), "connect");
        std::uint64_t offset = 0;
        for (std::size_t left = random.size(9); left != 0; --left) {
            const std::size_t size = random.size(14);
            put_pattern(fd, size, std::exchange(offset, offset + size));
            account.written += size;
            if (random.one_in(8)) sleep_ms(1);
        }
        if (info(fd).lane_sent != 0) account.used_lane = true;
        if (random.one_in(2)) shutdown(fd, SHUT_WR);
    }
}

void end_process(const std::string& way) {
    if (way == "exec") execl("/bin/true", "true", nullptr);
    if (way == "daemon") must(daemon(1, 1), "daemon");
    _exit(0);
}

}  // namespace

TEST_CASE("a socket that only a blocked call holds open ends with its process", "[bystanders]") {
    const std::string way = GENERATE("exit", "exec", "daemon");
    CAPTURE(way);
    constexpr std::size_t size = 50'000;
    Remote remote([&](int fd) {
        const Background reader([&] { return try_recv(fd); });
        REQUIRE(reader.blocked());
        put_pattern(fd, size);
        close(fd);
        end_process(way);
    });
    REQUIRE(remote.child.wait() == 0);
    take_pattern(remote.fd, size);
    REQUIRE(try_recv(remote.fd) == 0);
}

TEST_CASE("the end of a child that shares our memory costs us no lane", "[exec]") {
    bool execs = GENERATE(false, true);
    CAPTURE(execs);
    const auto child = [](void* argument) -> int {
        if (*static_cast<bool*>(argument)) execl("/bin/true", "true", nullptr);
        _exit(0);
    };
    std::vector<std::max_align_t> stack(1 << 14);
    const long id = must(clone(child, &stack.back(), CLONE_VM | SIGCHLD, &execs), "clone");
    REQUIRE(waitpid(static_cast<pid_t>(id), nullptr, 0) == id);
    const Pair p;
    REQUIRE(on_path(p.a));
}

TEST_CASE("what busy threads wrote outlives their process", "[bystanders]") {
    const std::string way = GENERATE("exit", "exec", "daemon", "handler");
    const std::uint64_t seed =
        first_seed() + GENERATE(range(0U, unsigned(setting("RSTEST_ROUNDS", 4))));
    CAPTURE(way, seed);
    const std::array<Listener, writer_count> listeners;
    const Shared<std::array<Account, writer_count>> accounts;
    Child writer([&] {
        std::list<Background> threads;
        for (unsigned i = 0; i < writer_count; ++i) {
            threads.emplace_back([&, i] {
                return write_for_ever(listeners[i].address, (*accounts)[i], Random(seed * 8 + i)),
                       0;
            });
        }
        expect(eventually([&] { return !lane_expected() || (*accounts)[0].used_lane; }), "a lane");
        sleep_ms(static_cast<int>(Random(seed).below(30)));
        if (way != "handler") end_process(way);
        set_handler(SIGTERM, [](int /*number*/) { _exit(0); });
        threads.front().signal(SIGTERM);
        sleep_forever();
    });
    std::atomic<bool> has_ended{false};
    std::list<Background> readers;
    std::array<std::uint64_t, writer_count> received{};
    for (unsigned i = 0; i < writer_count; ++i) {
        readers.emplace_back([&, i] {
            for (;;) {
                const bool is_last = has_ended;
                pollfd entry{listeners[i].fd, POLLIN, 0};
                if (poll(&entry, 1, 5) == 0) {
                    if (is_last) return 0;
                    continue;
                }
                const Fd fd = listeners[i].accept();
                const Ending ending = take_pattern_to_end(fd);
                received[i] += ending.offset;
                expect(ending.result == 0, "a clean end");
            }
        });
    }
    REQUIRE(writer.wait() == 0);
    has_ended = true;
    for (Background& reader : readers) reader.get();
    for (unsigned i = 0; i < writer_count; ++i) REQUIRE(received[i] >= (*accounts)[i].written);
}

TEST_CASE("a killed peer that had read everything never shows as an error", "[ending][one-host]") {
    for (int round = 0; round < 40; ++round) {
        const Remote remote([](int fd) {
            put(fd, "last");
            raise(SIGKILL);
        });
        const Epoll set;
        set.add(remote.fd, EPOLLIN | EPOLLRDHUP);
        char byte = 0;
        do {
            REQUIRE((set.wait_for(remote.fd) & (EPOLLERR | EPOLLHUP)) == 0);
        } while (must(read(remote.fd, &byte, 1), "read") != 0);
    }
}

TEST_CASE("a write to a killed peer wakes whoever waits for an error", "[ending][one-host]") {
    Remote remote(echo);
    REQUIRE(echoes(remote.fd));
    const Epoll edges;
    edges.add(remote.fd, EPOLLIN | EPOLLET);
    remote.child.kill();
    REQUIRE(try_recv(remote.fd) == 0);
    while (!edges.quiet()) continue;
    Background waiter([&] { return await(remote.fd, 0); });
    REQUIRE(waiter.blocked());
    REQUIRE(try_send(remote.fd) == 1);
    REQUIRE((edges.wait_for(remote.fd) & EPOLLHUP) != 0);
    REQUIRE((waiter.get() & POLLHUP) != 0);
    Address name;
    REQUIRE(result(getpeername(remote.fd, name.get(), &name.length)) == -ENOTCONN);
}

TEST_CASE("a reset that ends a batch of receives is left for the next call", "[ending]") {
    Pair p(Start::leaves_lane);
    char bytes[2][100];
    iovec vectors[2] = {{bytes[0], 100}, {bytes[1], 100}};
    mmsghdr batch[2] = {{{nullptr, 0, &vectors[0], 1, nullptr, 0, 0}, 0},
                        {{nullptr, 0, &vectors[1], 1, nullptr, 0, 0}, 0}};
    put(p.a, "first");
    await_queued(p.b, 5);
    Background reader([&] { return result(recvmmsg(p.b, batch, 2, 0, nullptr)); });
    REQUIRE(reader.blocked());
    set_linger(p.a, 0);
    p.a.close();
    REQUIRE(reader.get() == 1);
    REQUIRE(try_recv(p.b) == -ECONNRESET);
}

TEST_CASE("a read takes all that was queued, while the peer closes", "[ending][one-host]") {
    const std::string bytes(1 << 20, 'x');
    std::string room(bytes.size(), 0);
    for (int round = 0; round < 100; ++round) {
        Pair p;
        const std::size_t sent = must(send(p.a, bytes.data(), 512 << 10, MSG_DONTWAIT), "send");
        const long queued = ioctl_value(p.b, FIONREAD);
        std::atomic<int> ready{0};
        const auto meet = [&ready] {
            for (++ready; ready != 2;) sched_yield();
        };
        Background closer([&] { return meet(), p.a.close(), 0; });
        meet();
        const long got = must(recv(p.b, room.data(), room.size(), 0), "recv");
        closer.get();
        REQUIRE(got >= queued);
        REQUIRE(got + take_to_end(p.b).size() == sent);
    }
}

TEST_CASE("a write that follows the peer's shutdown of both ways is reset", "[ending][one-host]") {
    for (int round = 0; round < 20; ++round) {
        const Gate shut;
        Remote remote([&](int fd) {
            shut.wait();
            expect(try_send(fd) == 1, "a send");
            expect((await(fd, 0) & POLLHUP) != 0, "a reset");
        });
        must(shutdown(remote.fd, SHUT_RDWR), "shutdown");
        shut.open();
        REQUIRE(remote.child.wait() == 0);
    }
}

}  // namespace rs::test
