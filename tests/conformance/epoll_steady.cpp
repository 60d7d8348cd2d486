// An epoll set that has stopped growing. The library nests such a set in one of its own.
#include <sys/signalfd.h>

#include <deque>
#include <fstream>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

bool is_nested(const Epoll& set) {
    for (const std::string& fd : list_directory("/proc/self/fdinfo")) {
        std::ifstream words("/proc/self/fdinfo/" + fd);  // empty if it has been closed since
        for (std::string word; words >> word;) {
            if (word == "tfd:" && words >> word && word == std::to_string(set.fd)) return true;
        }
    }
    return false;
}

void sleep_often(const Epoll& set) {
    for (int i = 0; i < 40; ++i) REQUIRE(set.wait_for(-1, 1) == 0);
}

// A connection and a pipe.
struct SteadySet : Epoll {
    SteadySet() {
        add(p.b, EPOLLIN | EPOLLRDHUP);
        add(pipe.out, EPOLLIN);
        settle();
    }
    void settle() const {
        REQUIRE(eventually([&] {
            sleep_often(*this);
            return expected_path() != "shm" || is_nested(*this);
        }));
    }

    Pair p;
    Pipe pipe;
};

}  // namespace

TEST_CASE("a steady set's sleeper is woken by bytes, a kernel descriptor and an end", "[epoll]") {
    SteadySet set;
    const int timeout = GENERATE(-1, patience_ms);
    const auto events_after = [&](int fd, const auto& act) {
        Background waiter([&] { return set.wait_for(fd, timeout); });
        REQUIRE(waiter.blocked());
        act();
        return waiter.get();
    };
    char byte = 0;
    for (int round = 0; round < 20; ++round) {
        REQUIRE(events_after(set.p.b, [&] { put(set.p.a, "x"); }) == EPOLLIN);
        REQUIRE(take(set.p.b, 1) == "x");
        REQUIRE(events_after(set.pipe.out, [&] { must(write(set.pipe.in, "q", 1), "write"); }) ==
                EPOLLIN);
        REQUIRE(read(set.pipe.out, &byte, 1) == 1);
    }
    CHECK(info(set.p.a).pauses <= 2);
    CHECK(events_after(set.p.b, [&] { shutdown(set.p.a, SHUT_WR); }) == (EPOLLIN | EPOLLRDHUP));
}

TEST_CASE("a waiter that has only slept lately is still told all that is ready", "[epoll]") {
    // A slow peer on the waiter's own CPU teaches it that staying awake does not pay.
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    must(sched_setaffinity(0, sizeof one, &one), "sched_setaffinity");
    const SteadySet set;
    const bool has_bytes = GENERATE(true, false);
    const int timeout = GENERATE(1, -1);
    const Pair second(Start::leaves_lane);
    if (GENERATE(false, true)) set.add(second.b, EPOLLIN);
    char byte = 0;
    for (int round = 0; round < 20; ++round) {
        put(set.p.a, "x");
        REQUIRE(take(set.p.b, 1) == "x");
        for (int i = 0; i < 8; ++i) REQUIRE(set.wait_for(-1, 1) == 0);
        REQUIRE(write(set.pipe.in, "q", 1) == 1);
        if (has_bytes) put(set.p.a, "y");
        // Asking would tell the set.
        if (has_bytes && expected_path() != "shm") await_queued(set.p.b, 1);
        epoll_event events[4];
        REQUIRE(epoll_wait(set.fd, events, 4, timeout) == (has_bytes ? 2 : 1));
        CHECK(+events[0].data.fd == set.pipe.out);
        if (has_bytes) REQUIRE(take(set.p.b, 1) == "y");
        REQUIRE(read(set.pipe.out, &byte, 1) == 1);
    }
    for (int i = 0; i < 8; ++i) REQUIRE(set.wait_for(-1, 1) == 0);
    shutdown(set.p.a, SHUT_WR);
    REQUIRE(write(set.pipe.in, "q", 1) == 1);
    CHECK(set.wait_for(set.p.b, timeout) == (EPOLLIN | EPOLLRDHUP));
}

TEST_CASE("a wait after idle ones reports every lane that was ready before it", "[epoll]") {
    const std::deque<Pair> pairs(4);
    const Epoll set;
    for (const Pair& p : pairs) set.add(p.b, EPOLLIN);
    for (int round = 0; round < 40; ++round) {
        for (int i = 0; i < 2; ++i) REQUIRE(set.wait_for(-1, 1) == 0);
        for (const Pair& p : pairs) put(p.a, "x");
        if (expected_path() != "shm") {
            for (const Pair& p : pairs) await_queued(p.b, 1);
        }
        epoll_event events[8];
        REQUIRE(epoll_wait(set.fd, events, 8, -1) == 4);
        for (const Pair& p : pairs) REQUIRE(take(p.b, 1) == "x");
    }
}

TEST_CASE("a steady set's sleeper hears of a member that is added meanwhile", "[epoll]") {
    const SteadySet set;
    const Pipe later;
    Background waiter([&] { return set.wait_for(later.out, -1); });
    REQUIRE(waiter.blocked());
    set.add(later.out, EPOLLIN);
    CHECK(!is_nested(set));
    REQUIRE(waiter.blocked());
    REQUIRE(write(later.in, "q", 1) == 1);
    REQUIRE(waiter.get() == EPOLLIN);
    REQUIRE(set.control(EPOLL_CTL_DEL, later.out) == 0);
    set.settle();
}

TEST_CASE("a sleeper goes on with a set that is closed under it", "[epoll]") {
    SteadySet set;
    const bool is_steady = GENERATE(true, false);
    const bool has_copy = GENERATE(false, true);
    const bool by_bytes = GENERATE(true, false);
    CAPTURE(is_steady, has_copy, by_bytes);
    const Pipe later;
    if (!is_steady) set.add(later.out, EPOLLIN);
    const Fd copy(has_copy ? dup(set.fd) : -1);
    const int number = set.fd;
    Background waiter([&] {
        epoll_event event{};
        must(epoll_wait(number, &event, 1, -1), "epoll_wait");
        return event.data.fd;
    });
    REQUIRE(waiter.blocked());
    const Epoll other;
    other.add(later.in, EPOLLOUT);
    must(dup2(other.fd, number), "dup2");
    REQUIRE(waiter.blocked());
    REQUIRE(write(by_bytes ? set.p.a : set.pipe.in, "x", 1) == 1);
    REQUIRE(waiter.get() == (by_bytes ? set.p.b : set.pipe.out));
    if (by_bytes) REQUIRE(take(set.p.b, 1) == "x");
    CHECK(talks(set.p.a, set.p.b));
}

TEST_CASE("a steady set's sleeper outlasts the last lane and the set's first number", "[epoll]") {
    SteadySet set;
    Epoll copy;
    must(dup2(set.fd, copy.fd), "dup2");
    Background waiter([&] { return copy.wait_for(set.pipe.out, -1); });
    REQUIRE(waiter.blocked());
    if (GENERATE(false, true)) {
        set.fd.close();
    } else {
        set.p.b.close();
        set.p.a.close();
        CHECK(eventually([&] { return !is_nested(set); }));
    }
    REQUIRE(waiter.blocked());
    REQUIRE(write(set.pipe.in, "q", 1) == 1);
    CHECK(waiter.get() == EPOLLIN);
}

TEST_CASE("a steady set's sleeper is interrupted, cancelled, and never early", "[epoll][signals]") {
    const SteadySet set;
    catch_signal(SIGUSR1, SA_RESTART);
    const bool masked = GENERATE(false, true);
    const auto wait = [&] {
        sigset_t all;
        sigset_t none;
        sigfillset(&all);
        sigemptyset(&none);
        if (masked) pthread_sigmask(SIG_SETMASK, &all, nullptr);
        epoll_event event{};
        return result(epoll_pwait(set.fd, &event, 1, -1, masked ? &none : nullptr));
    };
    Background interrupted(wait);
    REQUIRE(interrupted.blocked());
    interrupted.signal(SIGUSR1);
    CHECK(interrupted.get() == -EINTR);
    Background cancelled(wait);
    REQUIRE(cancelled.blocked());
    CHECK(cancelled.cancel());

    const std::int64_t start = now_ms();
    CHECK(set.wait_for(-1, 30) == 0);
    CHECK(now_ms() - start >= 30);
    put(set.p.a, "x");
    CHECK(set.wait_for(set.p.b) == EPOLLIN);
}

TEST_CASE("a steady set's signalfd reports a signal for the waiting thread", "[epoll][signals]") {
    const SteadySet set;
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR2);
    const Fd signals(must(signalfd(-1, &wanted, 0), "signalfd"));
    set.add(signals, EPOLLIN);
    set.settle();
    Background waiter([&] {
        pthread_sigmask(SIG_BLOCK, &wanted, nullptr);
        return set.wait_for(signals, -1);
    });
    REQUIRE(waiter.blocked());
    waiter.signal(SIGUSR2);
    CHECK(waiter.get() == EPOLLIN);
}

TEST_CASE("sets can be nested as deep under a steady one as under any", "[epoll]") {
    const auto depth_under = [](const Epoll& top, bool sleeps) {
        std::deque<Epoll> chain(1);
        top.add(chain.back().fd, EPOLLIN);
        for (int i = 0; sleeps && i < 3; ++i) sleep_often(top);
        while (chain.size() < 8) {
            const Epoll& last = chain.back();
            if (last.control(EPOLL_CTL_ADD, chain.emplace_back().fd, EPOLLIN) != 0) break;
        }
        return chain.size();
    };
    CHECK(depth_under(SteadySet(), true) == depth_under(Epoll(), false));
}

}  // namespace rs::test
