// With default settings: short connections, which take spare lanes, and long calls, which are
// promoted in the middle.
#include <sys/sendfile.h>

#include <algorithm>
#include <list>
#include <set>
#include <sstream>
#include <thread>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr std::size_t mebibyte = 1 << 20;
constexpr std::size_t request_size = 64;

// The inodes of the lanes that this process has mapped.
std::set<std::string> mapped_lanes() {
    std::set<std::string> inodes;
    std::istringstream maps(read_file("/proc/self/maps"));
    for (std::string line; std::getline(maps, line);) {
        if (line.find("memfd:rspreload-lane") == std::string::npos) continue;
        std::istringstream fields(line);
        std::string inode;
        for (int field = 0; field < 5; ++field) fields >> inode;
        inodes.insert(inode);
    }
    return inodes;
}

// A process that echoes on each connection, with a thread for each.
struct EchoServer {
    Listener listener;
    Child child{[this] {
        for (std::list<Background> threads;;) {
            threads.emplace_back([fd = listener.accept().release()] {
                echo(Fd(fd));
                return 0;
            });
            threads.remove_if(
                [](Background& thread) { return thread.done() && thread.get() == 0; });
        }
    }};
};

// Returns the share of the replies that the kernel carried. Each `seed` gives other bytes.
double converse(int fd, std::size_t requests, std::uint64_t seed = 0) {
    const std::uint64_t before = kernel_received(fd);
    for (std::size_t i = 0; i < requests; ++i) {
        put_pattern(fd, request_size, seed * 7919 + i * request_size);
        take_pattern(fd, request_size, seed * 7919 + i * request_size);
    }
    return static_cast<double>(kernel_received(fd) - before) /
           static_cast<double>(requests * request_size);
}

// Until a connection of 50 requests has had a lane almost from its start.
void warm_up(const Address& server) {
    if (!lane_expected()) return;
    expect(eventually([&] { return converse(dial(server), 50) < 0.15; }), "an early lane");
}

}  // namespace

TEST_CASE("connections of tens of requests share a few lanes", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const EchoServer server;
    warm_up(server.listener.address);
    std::set<std::string> lanes;
    int early = 0;
    for (int round = 0; round < 200; ++round) {
        const Fd fd = dial(server.listener.address);
        early += converse(fd, 50, round) < 0.15 ? 1 : 0;
        lanes.merge(mapped_lanes());
    }
    CHECK((lane_expected() ? early > 150 : early == 0));
    CHECK(lanes.size() < 50);
}

TEST_CASE("a spare lane shows nothing of its last connection", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const EchoServer server;
    warm_up(server.listener.address);
    std::list<Background> clients;
    for (std::uint64_t seed = 1; seed <= 4; ++seed) {
        clients.emplace_back([&, seed] {
            Random random(seed);
            long on_lane = 0;
            // On a busy machine spares may come too late to pay. Then none is asked for, until
            // longer connections have shown that they do.
            const auto needs_more = [&, end = now_ms() + 3 * patience_ms] {
                return lane_expected() && on_lane <= 30 && now_ms() < end;
            };
            for (int round = 0; round < 150 || needs_more(); ++round) {
                const Fd fd = dial(server.listener.address);
                // Some end before the server has answered, and some leave bytes in the lane.
                const std::size_t usual = round < 150 ? 30 : 100;
                const std::size_t requests = random.one_in(8) ? random.below(3) : usual;
                if (requests != 0 && converse(fd, requests, random.below(1000)) < 0.5) ++on_lane;
                if (random.one_in(8)) request_return(fd);
                if (!random.one_in(3)) continue;
                put_pattern(fd, random.size(10));
                must(shutdown(fd, SHUT_WR), "shutdown");
                expect(take_pattern_to_end(fd).result == 0, "an EOF");
            }
            return on_lane;
        });
    }
    for (Background& client : clients) CHECK((client.get() > 30) == lane_expected());
}

TEST_CASE("unread bytes do not reach a lane's next connection", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Listener listener;
    int on_lane = 0;
    for (std::uint64_t round = 0; round < 100; ++round) {
        const Fd client = dial(listener.address);
        const Fd server = listener.accept();
        for (std::uint64_t i = 0; i < (round < 3 ? 1000 : 30); ++i) {
            for (const auto& [from, to] : {std::pair<int, int>(client, server), {server, client}}) {
                put_pattern(from, request_size, round + i);
                take_pattern(to, request_size, round + i);
            }
        }
        on_lane += info(client).lane_received != 0 ? 1 : 0;
        put(client, "never read");
        put(server, "nor this");
    }
    CHECK((on_lane > 50) == lane_expected());
}

TEST_CASE("a lane that a child has seen is not used again", "[short][one-host][library]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const EchoServer server;
    warm_up(server.listener.address);
    Fd fd;
    REQUIRE(eventually([&] { return converse(fd = dial(server.listener.address), 50) < 0.5; }));
    const Pipe report;
    const Child child([&] {
        const std::set<std::string> seen = mapped_lanes();
        expect(seen.size() == 1, "the open connection's lane, and no spare");
        must(write(report.in, seen.begin()->data(), seen.begin()->size()), "write");
        sleep_forever();
    });
    std::string seen(32, '\0');
    seen.resize(must(read(report.out, seen.data(), seen.size()), "read"));
    fd.close();
    warm_up(server.listener.address);
    CHECK_FALSE(mapped_lanes().contains(seen));
}

TEST_CASE("spare lanes, their link and our thread go away", "[short][one-host][library]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const EchoServer server;
    const std::size_t descriptors = descriptor_count();
    warm_up(server.listener.address);
    if (GENERATE(false, true)) {
        REQUIRE(setuid(getuid()) == 0);
        REQUIRE(mapped_lanes().empty());
        REQUIRE(thread_count() == 1);
    }
    // The status board stays.
    REQUIRE(eventually([&] {
        return mapped_lanes().empty() && thread_count() == 1 &&
               descriptor_count() <= descriptors + 1;
    }));
    warm_up(server.listener.address);
}

TEST_CASE("a client may be slow to take the spare that it asked for", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    EchoServer server;
    warm_up(server.listener.address);
    const Fd fd = dial(server.listener.address);
    converse(fd, 1);
    put_pattern(fd, 100);
    await_queued(fd, 100);
    SECTION("until it has expired") {
        sleep_ms(1200);
        take_pattern(fd, 100);
        REQUIRE(eventually([&] { return echoes(fd) && on_path(fd); }));
    }
    SECTION("and leave the socket to a child") {
        Child child([&] {
            take_pattern(fd, 100);
            converse(fd, 300);
        });
        REQUIRE(child.wait() == 0);
        converse(fd, 50);
    }
    SECTION("and its server be killed") {
        server.child.kill();
        const Ending ending = take_pattern_to_end(fd);
        REQUIRE((ending.offset == 100 && ending.result == 0));
    }
}

TEST_CASE("a pool that gets busy at once costs each connection the same", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const auto bytes_read_from_files = [] {
        return std::stol(read_file("/proc/self/io").substr(7));
    };
    const Listener listener;
    std::list<std::pair<Fd, Fd>> pool;
    while (pool.size() < 300) {
        Fd client = dial(listener.address);
        pool.emplace_back(std::move(client), listener.accept());
    }
    const long before = bytes_read_from_files();
    REQUIRE(eventually([&] {
        for (const auto& [client, server] : pool) put(client, "x");
        for (const auto& [client, server] : pool) put(server, take(server, 1));
        for (const auto& [client, server] : pool) take(client, 1);
        return std::ranges::all_of(pool, [](const auto& ends) { return on_path(ends.first); });
    }));
    // The proof of holding a socket is a line of 100 bytes in /proc, beside those of all the
    // others.
    CHECK((bytes_read_from_files() - before) / std::ssize(pool) < 10'000);
}

TEST_CASE("connections to a server without the library seldom search", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Listener listener;
    int searches = 0;
    for (int round = 0; round < 100; ++round) {
        const Fd client = dial(listener.address);
        const Fd server(must(unseen_call(SYS_accept4, listener.fd), "accept"));
        for (int i = 0; i < 50; ++i) REQUIRE(talks(client, server));
        searches += info(client).reason == "searching" ? 1 : 0;
    }
    CHECK(searches <= 6);
}

TEST_CASE("a long connection is promoted after many that did not pay", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Listener listener;
    for (int round = 0; round < 30; ++round) {
        const Fd client = dial(listener.address);
        const Fd server(must(unseen_call(SYS_accept4, listener.fd), "accept"));
        for (int i = 0; i < 50; ++i) REQUIRE(talks(client, server));
    }
    const Fd client = dial(listener.address);
    const Fd server = listener.accept();
    for (int i = 0; i < 500; ++i) REQUIRE(talks(client, server));
    promote(client, server);
}

TEST_CASE("a server with a process for each connection learns too", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const bool closes = GENERATE(true, false);
    constexpr std::size_t reply = 400'000;
    const Listener listener;
    const Shared<std::atomic<int>> searches;
    for (int round = 0; round < 60; ++round) {
        const Fd client = dial(listener.address);
        Child server([&] {
            const int fd = listener.accept().release();
            take_pattern(fd, request_size, 0);
            put_pattern(fd, reply, round);
            *searches += thread_count() > 1 ? 1 : 0;
            if (closes) close(fd);
        });
        put_pattern(client, request_size, 0);
        take_pattern(client, reply, round);
        REQUIRE(server.wait() == 0);
    }
    CHECK(*searches <= 12);

    const Fd client = dial(listener.address);
    const Child server([&] { echo(listener.accept()); });
    CHECK(eventually([&] { return converse(client, 100) == (lane_expected() ? 0 : 1); }));
}

TEST_CASE("a connection of 500 requests is on its lane for most of them", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Listener listener;
    const Child server([&] { echo(listener.accept()); });
    const Fd fd = dial(listener.address);
    // Paced, so that the time which a search takes on a busy machine does not count.
    double by_kernel = 0;
    for (int request = 0; request < 500; ++request) {
        by_kernel += converse(fd, 1);
        if (request < 100) sleep_ms(10);
    }
    CHECK((lane_expected() ? by_kernel <= 100 : by_kernel == 500));
}

TEST_CASE("one long call is promoted in the middle", "[short][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    constexpr std::size_t size = 16 * mebibyte;
    const std::string bytes = long_pattern(size);
    const Fd file = file_with(bytes);
    const bool by_sendfile = GENERATE(false, true);
    const bool waits_for_all = GENERATE(false, true);
    const bool has_threads = by_sendfile != waits_for_all;
    const auto by_kernel = [&] {
        const Listener listener;
        std::string got(size, '\0');
        Child sender([&] {
            if (has_threads) std::thread(sleep_forever).detach();
            const Fd fd = dial(listener.address);
            off_t offset = 0;
            const long sent =
                by_sendfile ? sendfile(fd, file, &offset, size) : write(fd, bytes.data(), size);
            expect(sent == size && offset == (by_sendfile ? sent : 0), "a whole transfer");
            // A close would resend what is still in the lane.
            take(fd, 1);
        });
        const Fd fd = listener.accept();
        if (waits_for_all) {
            expect(recv(fd, got.data(), size, MSG_WAITALL) == size, "a whole transfer");
            expect(got == bytes, "the same bytes");
        } else {
            take_pattern(fd, size);
        }
        put(fd, ".");
        expect(sender.wait() == 0, "the sender to succeed");
        return kernel_received(fd);
    };
    // A sender waits only a moment, which a busy machine may not give to the search.
    REQUIRE(eventually([&] { return (by_kernel() <= 2 * mebibyte) == lane_expected(); }));
}

TEST_CASE("a long call that stays on the kernel keeps its time-out and its signals", "[short]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Listener listener;
    const Fd reader = dial_unseen(listener.address);
    const Fd fd = listener.accept();
    const std::string bytes = long_pattern(64 * mebibyte);
    const auto send_all = [&] { return result(write(fd, bytes.data(), bytes.size())); };
    long sent = 0;
    SECTION("time-out") {
        set_timeout(fd, SO_SNDTIMEO, 100);
        sent = send_all();
    }
    SECTION("not blocking") {
        set_nonblocking(fd);
        sent = send_all();
    }
    SECTION("signal") {
        catch_signal(SIGUSR1, SA_RESTART);
        Background sender(send_all);
        REQUIRE(sender.blocked());
        REQUIRE(eventually([&] { return sender.done() || (sender.signal(SIGUSR1), false); }));
        sent = sender.get();
    }
    REQUIRE((sent > 0 && sent < std::ssize(bytes)));
    take_pattern(reader, sent);
    REQUIRE(await(fd, POLLOUT) == POLLOUT);
    REQUIRE(quiet(reader));
}

}  // namespace rs::test
