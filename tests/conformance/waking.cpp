// A peer on this host wakes the very thread that waits.
#include <list>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

enum class Way : std::uint8_t { in_recv, in_poll, in_poll_of_two, in_epoll };

// How often the library's thread has gone to sleep.
long service_sleeps() {
    for (const std::string& task : list_directory("/proc/self/task")) {
        const std::string status = read_file("/proc/self/task/" + task + "/status");
        if (!status.starts_with("Name:\trspreload")) continue;
        const std::string field = "\nvoluntary_ctxt_switches:";
        return std::stol(status.substr(status.find(field) + field.size()));
    }
    return 0;
}

// Until the end of the stream.
long echo_waiting(int fd, Way way) {
    const Pipe silent;
    const Epoll set;
    if (way == Way::in_epoll) set.add(fd, EPOLLIN);
    for (;;) {
        pollfd entries[] = {{fd, POLLIN, 0}, {silent.out, POLLIN, 0}};
        if (way == Way::in_poll) must(poll(entries, 1, -1), "poll");
        if (way == Way::in_poll_of_two) must(poll(entries, 2, -1), "poll");
        if (way == Way::in_epoll) expect(set.wait_for(fd, -1) == EPOLLIN, "an event");
        if (try_recv(fd) == 0) return 0;
        put(fd, "y");
    }
}

}  // namespace

TEST_CASE("sleepers on one link are woken without the library's thread", "[waking][one-host]") {
    const Way way = GENERATE(Way::in_recv, Way::in_poll, Way::in_poll_of_two, Way::in_epoll);
    std::list<Pair> pairs(4);
    std::list<Background> servers;
    for (const Pair& p : pairs) servers.emplace_back([&] { return echo_waiting(p.b, way); });
    const auto exchange = [&](int rounds) {
        for (int round = 0; round < rounds; ++round) {
            sleep_ms(1);  // longer than any spin
            for (const Pair& p : pairs) {
                put(p.a, "x");
                expect(take(p.a, 1) == "y", "an answer");
            }
        }
    };
    exchange(10);
    const long before = service_sleeps();
    const std::int64_t start = now_ms();
    exchange(100);
    // It wakes by itself to look at backlogs, twice in 30 ms at most.
    CHECK(service_sleeps() - before < 40 + (now_ms() - start) / 15);
    for (const Pair& p : pairs) CHECK(info(p.a).pauses == 0);
    for (const Pair& p : pairs) shutdown(p.a, SHUT_WR);
    for (Background& server : servers) CHECK(server.get() == 0);
}

TEST_CASE("sparse requests seldom wake the library's thread, which still watches the backlog",
          "[waking][one-host]") {
    const Pair p(Start::leaves_lane);
    const auto sleeps_in = [&](int rounds) {
        const long before = service_sleeps();
        for (int round = 0; round < rounds; ++round) {
            sleep_ms(70);
            expect(talks(p.a, p.b), "an exchange");
        }
        return service_sleeps() - before;
    };
    const std::uint64_t by_kernel = kernel_received(p.b);
    REQUIRE(eventually([&] { return sleeps_in(12) <= 4; }));
    if (lane_expected() && info(p.a).pauses == 0) CHECK(kernel_received(p.b) == by_kernel);
    put(p.a, "x");
    char byte = 0;
    REQUIRE(unseen_call(SYS_read, p.b, word(&byte), 1) == 1);
    CHECK(byte == 'x');
}

TEST_CASE("more sleepers than a link has bells are all woken", "[waking][one-host]") {
    const Way way = GENERATE(Way::in_poll_of_two, Way::in_epoll);
    // The second time, they get the bells of sets that have been closed.
    std::list<Pair> idle(1);
    for (int time = 0; time < 2; ++time) {
        std::list<Pair> pairs(40);
        std::list<Background> servers;
        for (const Pair& p : pairs) servers.emplace_back([&] { return echo_waiting(p.b, way); });
        for (int round = 0; round < 5; ++round) {
            REQUIRE(servers.back().blocked());
            for (const Pair& p : pairs) put(p.a, "x");
            for (const Pair& p : pairs) REQUIRE(take(p.a, 1) == "y");
        }
        for (const Pair& p : pairs) CHECK(info(p.a).pauses <= 1);
        for (const Pair& p : pairs) shutdown(p.a, SHUT_WR);
        for (Background& server : servers) CHECK(server.get() == 0);
    }
}

TEST_CASE("any of a set's sleepers can be the last one left", "[waking]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLET);
    for (int round = 0; round < 10; ++round) {
        Background first([&] { return set.wait_for(p.b, -1); });
        REQUIRE(first.blocked());
        Background second([&] { return set.wait_for(p.b, -1); });
        REQUIRE(second.blocked());
        REQUIRE((round % 2 == 0 ? first : second).cancel());
        put(p.a, "x");
        REQUIRE((round % 2 == 0 ? second : first).get() == EPOLLIN);
        REQUIRE(take(p.b, 1) == "x");
    }
    CHECK(info(p.a).pauses <= 2);
}

TEST_CASE("a set's second sleeper does not deafen its first", "[waking]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLET);
    for (int round = 0; round < 10; ++round) {
        Background first([&] { return set.wait_for(p.b, -1); });
        REQUIRE(first.blocked());
        Background second([&] { return set.wait_for(p.b, -1); });
        REQUIRE(second.blocked());
        put(p.a, "x");
        REQUIRE(eventually([&] { return first.done() || second.done(); }));
        REQUIRE(take(p.b, 1) == "x");
        (first.done() ? second : first).cancel();
    }
    CHECK(info(p.a).pauses <= 2);
}

TEST_CASE("every thread that is blocked on one socket gets its byte", "[waking]") {
    const Pair p;
    for (int round = 0; round < 20; ++round) {
        std::list<Background> readers;
        for (int i = 0; i < 3; ++i) readers.emplace_back([&] { return std::ssize(take(p.b, 1)); });
        for (const Background& reader : readers) REQUIRE(reader.blocked());
        put(p.a, "xyz");
        for (Background& reader : readers) REQUIRE(reader.get() == 1);
    }
    CHECK(info(p.a).pauses <= 2);
}

TEST_CASE("a real-time thread sleeps where an ordinary one would spin", "[waking][one-host]") {
    const auto move_to = [](int cpu) {
        cpu_set_t set{};
        CPU_SET(cpu, &set);
        return sched_setaffinity(0, sizeof set, &set) == 0;
    };
    if (!move_to(1)) skip("it needs two CPUs");
    const Remote peer([](int fd) {
        for (set_nonblocking(fd);; put(fd, "r")) {
            while (try_recv(fd) != 1) {
            }
            for (const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(25);
                 std::chrono::steady_clock::now() < end;) {
            }
        }
    });
    if (!move_to(0)) skip("it needs two CPUs");
    const sched_param priority{1};
    if (sched_setscheduler(0, GENERATE(SCHED_FIFO, SCHED_RR), &priority) != 0)
        skip("it needs the right to real-time scheduling");
    sleep_ms(10);
    rusage before{};
    rusage after{};
    getrusage(RUSAGE_THREAD, &before);
    for (int i = 0; i < 1000; ++i) {
        put(peer.fd, "q");
        REQUIRE(take(peer.fd, 1) == "r");
    }
    getrusage(RUSAGE_THREAD, &after);
    const sched_param none{};
    must(sched_setscheduler(0, SCHED_OTHER, &none), "the usual policy");
    REQUIRE(after.ru_nvcsw - before.ru_nvcsw > 500);
}

}  // namespace rs::test
