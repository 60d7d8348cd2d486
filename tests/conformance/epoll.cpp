// epoll(7).
#include <sys/eventfd.h>

#include <list>
#include <set>

#include "tests/support/test.hpp"

namespace rs::test {

TEST_CASE("epoll returns a connection and an eventfd together", "[epoll][field]") {
    const Pair p;
    const Fd counter(eventfd(1, 0));
    const Epoll set;
    set.add(p.b, EPOLLIN);
    set.add(counter, EPOLLIN);
    put(p.a, "x");
    await(p.b, POLLIN);
    epoll_event events[4];
    REQUIRE(epoll_wait(set.fd, events, 4, -1) == 2);
    REQUIRE(events[0].data.fd + events[1].data.fd == p.b + counter);
}

TEST_CASE("level-triggered events repeat until they are dealt with", "[epoll]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    REQUIRE(set.quiet());
    put(p.a, "ab");
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    take(p.b, 1);
    REQUIRE(set.wait_for(p.b, 0) == EPOLLIN);
    set.modify(p.b, EPOLLIN | EPOLLOUT);
    REQUIRE(set.wait_for(p.b, 0) == (EPOLLIN | EPOLLOUT));
    take(p.b, 1);
    REQUIRE(set.wait_for(p.b, 0) == EPOLLOUT);
    REQUIRE(set.control(EPOLL_CTL_DEL, p.b) == 0);
    put(p.a, "c");
    REQUIRE(set.quiet());
}

TEST_CASE("an edge is reported once for each arrival, read or not", "[epoll]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLET);
    for (int i = 0; i < 2; ++i) {
        put(p.a, "x");
        REQUIRE(set.wait_for(p.b) == EPOLLIN);
        REQUIRE(set.quiet());
    }
    Background waiter([&] { return set.wait_for(p.b); });
    REQUIRE(waiter.blocked());
    put(p.a, "x");
    REQUIRE(waiter.get() == EPOLLIN);
    set.modify(p.b, EPOLLIN | EPOLLET);
    REQUIRE(set.wait_for(p.b, 0) == EPOLLIN);
}

TEST_CASE("an edge follows EAGAIN once there is room", "[epoll]") {
    const Pair p;
    const Epoll set;
    set.add(p.a, EPOLLOUT | EPOLLET);
    REQUIRE(set.wait_for(p.a, 0) == EPOLLOUT);
    REQUIRE(set.quiet());
    const std::size_t held = fill(p.a);
    REQUIRE(set.quiet());
    Background waiter([&] { return set.wait_for(p.a); });
    REQUIRE(waiter.blocked());
    take_pattern(p.b, held);
    REQUIRE(waiter.get() == EPOLLOUT);
}

TEST_CASE("EOF is an edge of its own, after unread bytes", "[epoll]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLRDHUP | EPOLLET);
    put(p.a, "x");
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(eventually([&] { return set.wait_for(p.b) == (EPOLLIN | EPOLLRDHUP); }));
    REQUIRE(take_to_end(p.b) == "x");
}

TEST_CASE("a one-shot registration sleeps until it is rearmed", "[epoll]") {
    Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLONESHOT);
    put(p.a, "x");
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    put(p.a, "y");
    REQUIRE(set.quiet());
    REQUIRE(set.control(EPOLL_CTL_ADD, p.b, EPOLLIN) == -EEXIST);
    set.modify(p.b, EPOLLIN | EPOLLONESHOT);
    REQUIRE(set.wait_for(p.b, 0) == EPOLLIN);
    set_linger(p.a, 0);
    p.a.close();
    await(p.b, 0);
    REQUIRE(set.quiet());
}

TEST_CASE("a spent one-shot registration stays spent through promotion and return", "[epoll]") {
    const Pair p(Start::unpromoted);
    const Epoll set;
    set.add(p.b, EPOLLOUT | EPOLLONESHOT);
    REQUIRE(set.wait_for(p.b) == EPOLLOUT);
    promote(p.a, p.b);
    REQUIRE(set.quiet());
    request_return(p.b);
    REQUIRE(set.quiet());
    set.modify(p.b, EPOLLOUT | EPOLLONESHOT);
    REQUIRE(set.wait_for(p.b) == EPOLLOUT);
}

TEST_CASE("errors and hang-ups are reported unasked", "[epoll]") {
    Pair p;
    const Epoll set;
    set.add(p.b, 0);
    set_linger(p.a, 0);
    p.a.close();
    REQUIRE(set.wait_for(p.b) == (EPOLLERR | EPOLLHUP));
}

TEST_CASE("epoll_ctl and epoll_wait refuse what the kernel refuses", "[epoll]") {
    const Pair p;
    const Epoll set;
    epoll_event event{EPOLLIN, {}};
    REQUIRE(set.control(EPOLL_CTL_MOD, p.b, EPOLLIN) == -ENOENT);
    REQUIRE(set.control(EPOLL_CTL_DEL, p.b) == -ENOENT);
    REQUIRE(set.control(99, p.b) == -EINVAL);
    REQUIRE(set.control(EPOLL_CTL_ADD, p.b, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT) == -EINVAL);
    REQUIRE(result(epoll_ctl(set.fd, EPOLL_CTL_ADD, p.b, nullptr)) == -EFAULT);
    REQUIRE(result(epoll_ctl(p.a, EPOLL_CTL_ADD, p.b, &event)) == -EINVAL);
    REQUIRE(result(epoll_ctl(-1, EPOLL_CTL_ADD, p.b, &event)) == -EBADF);
    set.add(p.b, EPOLLIN);
    REQUIRE(set.control(EPOLL_CTL_ADD, p.b, EPOLLIN) == -EEXIST);
    REQUIRE(set.control(EPOLL_CTL_MOD, p.b, EPOLLIN | EPOLLEXCLUSIVE) == -EINVAL);
    REQUIRE(result(epoll_ctl(set.fd, EPOLL_CTL_DEL, p.b, nullptr)) == 0);
    set.add(p.b, EPOLLIN | EPOLLEXCLUSIVE);
    REQUIRE(set.control(EPOLL_CTL_MOD, p.b, EPOLLIN) == -EINVAL);
    const volatile int none = 0;
    REQUIRE(result(epoll_wait(set.fd, &event, none, 0)) == -EINVAL);
}

TEST_CASE("an event carries all 64 bits of the latest data", "[epoll]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLOUT);
    for (const std::uint64_t data : {0UL, ~0UL, 0x8000'0000'0000'0001UL}) {
        epoll_event event{EPOLLOUT, {.u64 = data}};
        REQUIRE(epoll_ctl(set.fd, EPOLL_CTL_MOD, p.b, &event) == 0);
        event = {};
        REQUIRE(epoll_wait(set.fd, &event, 1, -1) == 1);
        REQUIRE(+event.data.u64 == data);
    }
}

TEST_CASE("a registration lasts until the last copy is closed", "[epoll]") {
    Pair p;
    const Epoll set;
    const int number = p.b;
    Fd copy(dup(p.b));
    set.add(p.b, EPOLLIN);
    set.add(copy, EPOLLIN);
    put(p.a, "x");
    await(copy, POLLIN);
    epoll_event events[4];
    REQUIRE(epoll_wait(set.fd, events, 4, -1) == 2);
    REQUIRE(set.control(EPOLL_CTL_DEL, copy) == 0);
    p.b.close();
    REQUIRE(set.wait_for(number) == EPOLLIN);
    copy.close();
    REQUIRE(set.quiet());
}

TEST_CASE("a closed socket leaves its set, though its last bytes are still on the way", "[epoll]") {
    Pair p;
    const Epoll set;
    set.add(p.a, EPOLLIN | EPOLLOUT);
    const std::size_t held = fill(p.a);
    p.a.close();
    REQUIRE(take_pattern_to_end(p.b).offset == held);
    REQUIRE(set.quiet());
    const Pair next;
    set.add(next.a, EPOLLOUT);
    REQUIRE(set.wait_for(next.a) == EPOLLOUT);
}

TEST_CASE("one socket reports to several sets, and to a copy of a set", "[epoll]") {
    const Pair p;
    const Epoll level;
    Epoll edge;
    level.add(p.b, EPOLLIN);
    edge.add(p.b, EPOLLIN | EPOLLET);
    edge.fd = Fd(dup(edge.fd));
    Background first([&] { return level.wait_for(p.b); });
    Background second([&] { return edge.wait_for(p.b); });
    REQUIRE((first.blocked() && second.blocked()));
    put(p.a, "x");
    REQUIRE((first.get() == EPOLLIN && second.get() == EPOLLIN));
    edge.fd.close();
    REQUIRE(level.wait_for(p.b, 0) == EPOLLIN);
}

TEST_CASE("adding or rearming a ready socket wakes a thread that already waits", "[epoll]") {
    const Pair p;
    const Epoll set;
    put(p.a, "x");
    for (const int operation : {EPOLL_CTL_ADD, EPOLL_CTL_MOD}) {
        Background waiter([&] { return set.wait_for(p.b); });
        REQUIRE(waiter.blocked());
        REQUIRE(set.control(operation, p.b, EPOLLIN | EPOLLONESHOT) == 0);
        REQUIRE(waiter.get() == EPOLLIN);
    }
}

TEST_CASE("a socket added under a waiting thread wakes it later", "[epoll]") {
    const Pair p;
    const Epoll set;
    Background waiter([&] { return set.wait_for(p.b); });
    REQUIRE(waiter.blocked());
    set.add(p.b, EPOLLIN);
    REQUIRE(waiter.blocked());
    put(p.a, "x");
    REQUIRE(waiter.get() == EPOLLIN);
}

TEST_CASE("a level-triggered event wakes every thread on the set", "[epoll]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    std::list<Background> waiters;
    for (int i = 0; i < 3; ++i) {
        REQUIRE(waiters.emplace_back([&] { return set.wait_for(p.b); }).blocked());
    }
    put(p.a, "x");
    for (Background& waiter : waiters) REQUIRE(waiter.get() == EPOLLIN);
}

TEST_CASE("a pool of threads gets each one-shot event exactly once", "[epoll]") {
    const Pair pairs[2];
    const Fd stop(eventfd(0, 0));
    const Epoll set;
    set.add(stop, EPOLLIN);
    for (const Pair& p : pairs) set.add(p.b, EPOLLIN | EPOLLONESHOT);
    const auto serve = [&] {
        for (long served = 0;; ++served) {
            epoll_event event{};
            expect(epoll_wait(set.fd, &event, 1, -1) == 1, "an event");
            const int fd = event.data.fd;
            if (fd == stop) return served;
            expect(try_recv(fd, MSG_DONTWAIT) == 1, "a byte for each event");
            put(fd, "y");
            set.modify(fd, EPOLLIN | EPOLLONESHOT);
        }
    };
    Background pool[] = {Background(serve), Background(serve), Background(serve)};
    for (int round = 0; round < 150; ++round) {
        for (const Pair& p : pairs) put(p.a, "x");
        for (const Pair& p : pairs) take(p.a, 1);
    }
    eventfd_write(stop, 1);
    REQUIRE(pool[0].get() + pool[1].get() + pool[2].get() == 300);
}

TEST_CASE("a short event array takes turns among all that are ready", "[epoll]") {
    const Pair p;
    const Fd counters[] = {Fd(eventfd(1, 0)), Fd(eventfd(1, 0))};
    const Epoll set;
    set.add(p.a, EPOLLOUT);
    set.add(p.b, EPOLLOUT);
    for (const Fd& counter : counters) set.add(counter, EPOLLIN);
    std::set<int> seen;
    for (int i = 0; i < 20; ++i) {
        epoll_event event{};
        REQUIRE(epoll_wait(set.fd, &event, 1, -1) == 1);
        seen.insert(+event.data.fd);
        sleep_ms(1);
    }
    REQUIRE(seen.size() == 4);
}

TEST_CASE("a busy connection does not starve a listener in the same set", "[epoll]") {
    const Pair p;
    const Listener listener;
    const Epoll set;
    set.add(p.a, EPOLLOUT);
    set.add(listener.fd, EPOLLIN);
    for (int i = 0; i < 1000; ++i) expect(set.wait_for(p.a) == EPOLLOUT, "room");
    const Fd client = dial(listener.address);
    int waits = 0;
    while (set.wait_for(listener.fd) == 0 && waits < 100'000) ++waits;
    REQUIRE(waits < 100'000);
}

TEST_CASE("an outer set reports a connection that completes", "[epoll][field]") {
    const Listener listener;
    const Epoll inner;
    const Epoll outer;
    const Fd client = dial(listener.address, SOCK_NONBLOCK);
    inner.add(client, EPOLLOUT);
    outer.add(inner.fd, EPOLLIN);
    REQUIRE(outer.wait_for(inner.fd) == EPOLLIN);
    REQUIRE(inner.wait_for(client, 0) == EPOLLOUT);
}

TEST_CASE("a set that is nested or polled wakes its waiter", "[epoll]") {
    const Pair p(Start::leaves_lane);
    const Epoll inner;
    const Epoll outer;
    std::function<long()> wait = [&] { return outer.wait_for(inner.fd); };
    SECTION("nested after the socket joined") {
        inner.add(p.b, EPOLLIN);
        outer.add(inner.fd, EPOLLIN);
    }
    SECTION("nested before the socket joined") {
        outer.add(inner.fd, EPOLLIN);
        inner.add(p.b, EPOLLIN);
    }
    SECTION("polled") {
        inner.add(p.b, EPOLLIN);
        wait = [&] { return await(inner.fd, POLLIN); };
    }
    for (int round = 0; round < 3; ++round) {
        Background waiter(wait);
        REQUIRE(waiter.blocked());
        put(p.a, "x");
        REQUIRE(waiter.get() == EPOLLIN);
        REQUIRE(inner.wait_for(p.b, 0) == EPOLLIN);
        REQUIRE(take(p.b, 1) == "x");
    }
}

TEST_CASE("an edge-triggered writer hears of a shutdown, and not of arrivals", "[epoll]") {
    const Pair p(Start::leaves_lane);
    const Epoll set;
    set.add(p.a, EPOLLOUT | EPOLLRDHUP | EPOLLET);
    REQUIRE(set.wait_for(p.a) == EPOLLOUT);
    put(p.b, "x");
    REQUIRE(take(p.a, 1) == "x");
    REQUIRE(set.quiet());
    const bool is_own = GENERATE(false, true);
    must(shutdown(is_own ? p.a : p.b, SHUT_WR), "shutdown");
    REQUIRE(set.wait_for(p.a) == (is_own ? EPOLLOUT : EPOLLOUT | EPOLLRDHUP));
}

}  // namespace rs::test
