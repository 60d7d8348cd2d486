// Which members an epoll_wait reports, and in what order.
#include <algorithm>
#include <atomic>
#include <deque>
#include <list>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

std::vector<int> ready_now(const Epoll& set, int room, int timeout_ms = 0) {
    std::vector<epoll_event> events(room);
    events.resize(must(epoll_wait(set.fd, events.data(), room, timeout_ms), "epoll_wait"));
    std::vector<int> members;
    for (const epoll_event& event : events) members.push_back(event.data.fd);
    return members;
}

}  // namespace

TEST_CASE("epoll reports sockets in the order in which they became ready", "[epoll][one-host]") {
    const std::uint32_t mode = GENERATE(0U, std::uint32_t{EPOLLET});
    const int room = GENERATE(1, 2, 16);
    const std::deque<Pair> pairs(5);
    const Epoll set;
    for (const Pair& p : pairs) set.add(p.b, EPOLLIN | mode);
    Random random(1);
    for (int round = 0; round < 100; ++round) {
        REQUIRE(ready_now(set, room).empty());
        // Members go cold meanwhile.
        if (random.one_in(5)) REQUIRE(set.wait_for(-1, 1) == 0);
        std::vector<int> expected;
        for (int write = 0; write < 20; ++write) {
            const Pair& p = pairs[random.below(pairs.size())];
            const int queued = ioctl_value(p.b, FIONREAD);
            set_option(p.a, IPPROTO_TCP, TCP_NODELAY, 1);
            put(p.a, "x");
            await_queued(p.b, queued + 1);
            if (queued == 0) expected.push_back(p.b);
        }
        std::vector<int> reported;
        while (reported.size() < expected.size()) {
            const std::vector<int> some = ready_now(set, room);
            REQUIRE(!some.empty());
            for (const int fd : some) REQUIRE(try_recv(reported.emplace_back(fd)) > 0);
        }
        REQUIRE(reported == expected);
    }
}

TEST_CASE("the order holds when a writer's clock is ahead", "[epoll][one-host]") {
    advance_clock_of_children(1000);
    const UnixPair cue;
    const Remote ahead([&](int fd) {
        for (;;) put(fd, take(cue.b, 1));
    });
    const Pair here;
    const Epoll set;
    for (const int fd : {+ahead.fd, +here.b}) set.add(fd, EPOLLIN);
    set_option(here.a, IPPROTO_TCP, TCP_NODELAY, 1);
    for (int round = 0; round < 6; ++round) {
        REQUIRE(ready_now(set, 4).empty());
        std::vector<int> expected{ahead.fd, here.b};
        if (round % 2 != 0) std::ranges::reverse(expected);
        for (const int fd : expected) {
            put(fd == here.b ? here.a : cue.a, "x");
            await_queued(fd, 1);
        }
        REQUIRE(ready_now(set, 4) == expected);
        for (const int fd : expected) REQUIRE(take(fd, 1) == "x");
    }
}

TEST_CASE("the order holds when the waiter stays away for long", "[epoll][one-host]") {
    const std::deque<Pair> pairs(2);
    const Epoll set;
    for (const Pair& p : pairs) {
        set.add(p.b, EPOLLIN);
        set_option(p.a, IPPROTO_TCP, TCP_NODELAY, 1);
    }
    int compared = 0;
    // Unread bytes go to TCP after a while, and later ones then start there.
    for (const int first : {0, 1, 1, 0, 1}) {
        REQUIRE(ready_now(set, 4).empty());
        const std::vector<int> expected{pairs[first].b, pairs[1 - first].b};
        put(pairs[first].a, "x");
        sleep_ms(first == 0 ? 30 : 150);
        put(pairs[1 - first].a, "x");
        sleep_ms(first == 0 ? 150 : 30);
        for (const int fd : expected) await_queued(fd, 1);
        // For the instant of their move to TCP, bytes are in neither place.
        if (const std::vector<int> reported = ready_now(set, 4); reported.size() == 2) {
            REQUIRE(reported == expected);
            ++compared;
        }
        for (const int fd : expected) REQUIRE(take(fd, 1) == "x");
    }
    REQUIRE(compared >= 4);
}

TEST_CASE("a waiter that was away gets busy and quiet connections in order", "[epoll][one-host]") {
    const std::size_t busy_count = GENERATE(1, 2);
    std::deque<Pair> pairs(busy_count);
    // This option keeps a connection on the kernel.
    for (int i = 0; i < 2; ++i)
        set_option(pairs.emplace_back(Start::unpromoted).b, SOL_SOCKET, SO_TIMESTAMP, 1);
    const Epoll set;
    std::vector<std::size_t> order;
    for (const Pair& p : pairs) {
        set.add(p.b, EPOLLIN);
        set_option(p.a, IPPROTO_TCP, TCP_NODELAY, 1);
        order.push_back(order.size());
    }
    // Two of the kernel's ticks, which a coarse clock may be behind by.
    timespec tick{};
    clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
    const int gap_ms = static_cast<int>(2 * tick.tv_nsec / 1'000'000 + 2);
    int rounds = 0;
    int in_order = 0;
    do {
        REQUIRE(ready_now(set, 8).empty());
        std::vector<int> expected;
        for (const std::size_t index : order) {
            put(pairs[index].a, "x");
            await_queued(expected.emplace_back(pairs[index].b), 1);
            sleep_ms(gap_ms);
        }
        ++rounds;
        in_order += ready_now(set, 8) == expected ? 1 : 0;
        for (const int fd : expected) REQUIRE(take(fd, 1) == "x");
    } while (std::ranges::next_permutation(order).found);
    // A machine that is held up loses ticks, or moves the bytes to TCP.
    REQUIRE(in_order > rounds / 2);
}

TEST_CASE("a wait that slept leaves out only later events, for the next", "[epoll][one-host]") {
    const bool then_pipe = GENERATE(false, true);
    const std::deque<Pair> pairs(8);
    const Pipe pipe;
    const Epoll set;
    set.add(pipe.out, EPOLLIN | EPOLLET);
    for (const Pair& p : pairs) {
        set.add(p.b, EPOLLIN | EPOLLET);
        set_option(p.a, IPPROTO_TCP, TCP_NODELAY, 1);
    }
    int out_of_order = 0;
    for (std::size_t round = 0; round < 24; ++round) {
        std::vector<int> first;
        Background waiter([&] {
            first = ready_now(set, 16, patience_ms);
            return 0;
        });
        REQUIRE(waiter.blocked());
        std::vector<int> written;
        for (std::size_t i = 0; i < pairs.size(); ++i) {
            const Pair& p = pairs[(round + 3 * i) % pairs.size()];
            put(p.a, "x");
            written.push_back(p.b);
        }
        if (then_pipe) REQUIRE(write(pipe.in, "x", 1) == 1);
        waiter.get();
        const bool overtaken = std::erase(first, pipe.out) != 0 && first != written;
        for (const int fd : ready_now(set, 16)) {
            if (fd != pipe.out) first.push_back(fd);
        }
        REQUIRE(std::ranges::is_permutation(first, written));
        if (overtaken || first != written) ++out_of_order;
        for (const int fd : written) REQUIRE(take(fd, 1) == "x");
    }
    // A waiter may be preempted between its looks at two members: see docs/limits.md.
    REQUIRE(out_of_order <= (expected_path() == "kernel" ? 0 : 2));
}

TEST_CASE("a close is reported no later than what the peer then writes elsewhere",
          "[epoll][one-host]") {
    const Pair other;
    set_option(other.a, IPPROTO_TCP, TCP_NODELAY, 1);
    for (int round = 0; round < 20; ++round) {
        Pair closing(Start::leaves_lane);
        const Epoll set;
        for (const int fd : {+other.b, +closing.b}) set.add(fd, EPOLLIN);
        Background waiter([&] {
            epoll_event events[2];
            must(epoll_wait(set.fd, events, 2, patience_ms), "epoll_wait");
            return events[0].data.fd;
        });
        REQUIRE(waiter.blocked());
        sleep_ms(2);
        closing.a.close();
        put(other.a, "x");
        REQUIRE(waiter.get() == closing.b);
        REQUIRE(take(other.b, 1) == "x");
    }
}

TEST_CASE("a busy socket does not hide or pass a descriptor that was ready before it", "[epoll]") {
    const Pair p;
    const Pipe pipe;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    set.add(pipe.out, EPOLLIN);
    set_option(p.a, IPPROTO_TCP, TCP_NODELAY, 1);
    for (int round = 0; round < 20; ++round) {
        for (int i = 0; i < 40; ++i) {
            put(p.a, "x");
            REQUIRE((set.wait_for(p.b) == EPOLLIN && take(p.b, 1) == "x"));
        }
        REQUIRE(ready_now(set, 4).empty());
        REQUIRE(write(pipe.in, "q", 1) == 1);
        put(p.a, "x");
        await_queued(p.b, 1);
        pollfd both[] = {{p.b, POLLIN, 0}, {pipe.out, POLLIN, 0}};
        if (round % 2 == 0) REQUIRE(poll(both, 2, patience_ms) == 2);
        REQUIRE(ready_now(set, 4) == std::vector<int>{pipe.out, p.b});
        char byte = 0;
        REQUIRE((read(pipe.out, &byte, 1) == 1 && take(p.b, 1) == "x"));
    }
}

TEST_CASE("a wait that is under way reports no event without an earlier one", "[epoll][one-host]") {
    const bool by_poll = GENERATE(false, true);
    const bool pipe_first = GENERATE(false, true);
    CAPTURE(by_poll, pipe_first);
    constexpr int rounds = 10'000;
    const Pipe pipe;
    const Remote remote([&](int fd) {
        for (char byte = 0; read(fd, &byte, 1) == 1;) {
            must(write(pipe_first ? pipe.in : fd, "1", 1), "write");
            must(write(pipe_first ? fd : pipe.in, "2", 1), "write");
        }
    });
    const int earlier = pipe_first ? pipe.out : remote.fd;
    const int later = pipe_first ? remote.fd : pipe.out;
    const Epoll set;
    if (!by_poll) {
        for (const int fd : {earlier, later}) set.add(fd, EPOLLIN);
    }
    int left_out = 0;
    for (int round = 0; round < rounds; ++round) {
        put(remote.fd, "?");
        if (by_poll) {
            // Linux looks at the entries one by one.
            pollfd both[] = {{later, POLLIN, 0}, {earlier, POLLIN, 0}};
            must(poll(both, 2, patience_ms), "poll");
            left_out += both[1].revents == 0 ? 1 : 0;
        } else {
            left_out += std::ranges::count(ready_now(set, 2, patience_ms), earlier) == 0 ? 1 : 0;
        }
        char byte = 0;
        for (const int fd : {earlier, later}) must(read(fd, &byte, 1), "read");
    }
    REQUIRE(left_out == 0);
}

TEST_CASE("a one-shot that has fired does not keep a socket in another set on the kernel",
          "[epoll][one-host]") {
    const Pair p(Start::unpromoted);
    const Epoll once;
    const Epoll always;
    once.add(p.b, EPOLLIN | EPOLLONESHOT);
    put(p.a, "x");
    REQUIRE((once.wait_for(p.b) == EPOLLIN && take(p.b, 1) == "x"));
    always.add(p.b, EPOLLIN);
    promote(p.a, p.b);
    put(p.a, "y");
    REQUIRE(always.wait_for(p.b) == EPOLLIN);
    REQUIRE(once.quiet());
    once.modify(p.b, EPOLLIN | EPOLLONESHOT);
    REQUIRE(once.wait_for(p.b) == EPOLLIN);
    REQUIRE(once.quiet());
}

TEST_CASE("one arming of a one-shot gives one event, also around a promotion",
          "[epoll][one-host]") {
    const Epoll set;
    std::atomic<long> unanswered{0};
    std::atomic<long> extra{0};
    std::atomic<bool> over{false};
    const auto arm = [&](int operation, int fd) {
        ++unanswered;
        expect(set.control(operation, fd, EPOLLIN | EPOLLONESHOT) == 0, "epoll_ctl");
    };
    std::list<Background> threads;
    for (int i = 0; i < 4; ++i) {
        threads.emplace_back([&] {
            for (epoll_event event{}; !over;) {
                if (epoll_wait(set.fd, &event, 1, 10) != 1) continue;
                if (--unanswered < 0) ++extra;
                char byte = 0;
                if (recv(event.data.fd, &byte, 1, MSG_DONTWAIT) == 1) put(event.data.fd, "y");
                if (byte != '.') arm(EPOLL_CTL_MOD, event.data.fd);
            }
            return 0;
        });
    }
    std::deque<Pair> pairs;
    for (int connection = 0; connection < 100 && extra == 0; ++connection) {
        const Pair& p = pairs.emplace_back(Start::unpromoted);
        for (const int fd : {+p.a, +p.b}) set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        arm(EPOLL_CTL_ADD, p.b);
        put(p.a, "xxxxxxxx");
        while (!on_path(p.a) || !on_path(p.b)) put(p.a, take(p.a, 1));
        put(p.a, ".");
        take(p.a, 9);
    }
    over = true;
    for (Background& thread : threads) thread.get();
    CHECK(extra == 0);
}

}  // namespace rs::test
