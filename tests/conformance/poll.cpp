// poll, select, and their forms with a signal mask.
#include <sys/eventfd.h>
#include <sys/select.h>

#include "tests/support/test.hpp"

extern "C" int __poll_chk(pollfd*, nfds_t, int, size_t);
extern "C" int __ppoll_chk(pollfd*, nfds_t, const timespec*, const sigset_t*, size_t);

namespace rs::test {
namespace {

fd_set set_of(std::initializer_list<int> members) {
    fd_set set;
    FD_ZERO(&set);
    for (const int fd : members) FD_SET(fd, &set);
    return set;
}

bool has(const fd_set& set, int fd) {
    return FD_ISSET(fd, &set);
}

}  // namespace

TEST_CASE("every waiting call wakes when the peer sends", "[poll][field]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    pollfd entry{p.b, POLLIN, 0};
    fd_set readable;
    epoll_event event{};
    sigset_t none;
    sigemptyset(&none);
    const std::function<long()> waits[] = {
        [&] { return poll(&entry, 1, -1); },
        [&] { return __poll_chk(&entry, 1, -1, sizeof entry); },
        [&] { return ppoll(&entry, 1, nullptr, &none); },
        [&] { return __ppoll_chk(&entry, 1, nullptr, nullptr, sizeof entry); },
        [&] { return select(p.b + 1, &readable, nullptr, nullptr, nullptr); },
        [&] { return pselect(p.b + 1, &readable, nullptr, nullptr, nullptr, &none); },
        [&] { return epoll_wait(set.fd, &event, 1, -1); },
        [&] { return epoll_pwait(set.fd, &event, 1, -1, &none); },
        [&] { return epoll_pwait2(set.fd, &event, 1, nullptr, &none); },
    };
    for (const auto& wait : waits) {
        INFO("call " << &wait - waits);
        readable = set_of({p.b});
        Background waiter(wait);
        REQUIRE(waiter.blocked());
        put(p.a, "x");
        REQUIRE(waiter.get() == 1);
        REQUIRE(take(p.b, 1) == "x");
    }
}

TEST_CASE("every waiting call waits out its time-out", "[poll]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    pollfd entry{p.b, POLLIN, POLLERR};
    fd_set readable;
    epoll_event event{};
    const timespec limit{0, 40'000'000};
    timeval left{0, 40'000};
    const std::function<long()> waits[] = {
        [&] { return poll(&entry, 1, 40); },
        [&] { return ppoll(&entry, 1, &limit, nullptr); },
        [&] { return epoll_wait(set.fd, &event, 1, 40); },
        [&] { return epoll_pwait2(set.fd, &event, 1, &limit, nullptr); },
        [&] { return pselect(p.b + 1, &readable, nullptr, nullptr, &limit, nullptr); },
        [&] { return select(p.b + 1, &readable, nullptr, nullptr, &left); },
    };
    for (const auto& wait : waits) {
        INFO("call " << &wait - waits);
        readable = set_of({p.b});
        const std::int64_t start = now_ms();
        REQUIRE(wait() == 0);
        REQUIRE(now_ms() - start >= 40);
    }
    REQUIRE(entry.revents == 0);
    REQUIRE(!has(readable, p.b));
    REQUIRE(left.tv_sec + left.tv_usec == 0);
}

TEST_CASE("poll answers each entry for itself", "[poll]") {
    const Pair p;
    const Fd counter(eventfd(1, 0));
    const int closed = Fd(dup(counter));
    put(p.a, "x");
    await(p.b, POLLIN);
    pollfd entries[] = {
        {p.b, POLLIN, 0},      {-1, POLLIN, POLLIN},
        {p.a, POLLIN, POLLIN}, {p.b, POLLOUT, 0},
        {counter, POLLIN, 0},  {closed, POLLIN, 0},
        {p.b, 0, POLLIN},      {p.b, POLLRDNORM | POLLWRNORM | POLLRDBAND | POLLWRBAND, 0},
    };
    REQUIRE(poll(entries, std::size(entries), -1) == 5);
    std::vector<int> got;
    for (const pollfd& entry : entries) got.push_back(entry.revents);
    REQUIRE(got ==
            std::vector{POLLIN, 0, 0, POLLOUT, POLLIN, POLLNVAL, 0, POLLRDNORM | POLLWRNORM});
}

TEST_CASE("select counts bits, and leaves the time that is left", "[poll]") {
    const Pair p;
    const Pipe pipe;
    put(p.a, "x");
    await(p.b, POLLIN);
    fd_set readable = set_of({p.a, p.b, pipe.out});
    fd_set writable = set_of({p.b, pipe.in});
    fd_set urgent = set_of({p.a, p.b});
    timeval left{100, 0};
    REQUIRE(select(FD_SETSIZE, &readable, &writable, &urgent, &left) == 3);
    REQUIRE((has(readable, p.b) && !has(readable, p.a) && !has(readable, pipe.out)));
    REQUIRE((has(writable, p.b) && has(writable, pipe.in) && !has(urgent, p.b)));
    REQUIRE(left.tv_sec > 50);
}

TEST_CASE("select and ppoll refuse bad arguments", "[poll]") {
    const Pair p;
    const int closed = Fd(dup(p.a));
    fd_set readable = set_of({p.b, closed});
    REQUIRE(result(select(closed + p.b, &readable, nullptr, nullptr, nullptr)) == -EBADF);
    readable = set_of({p.b});
    timeval negative{-1, 0};
    REQUIRE(result(select(p.b + 1, &readable, nullptr, nullptr, &negative)) == -EINVAL);
    REQUIRE(result(select(-1, &readable, nullptr, nullptr, nullptr)) == -EINVAL);
    pollfd entry{p.b, POLLIN, 0};
    const timespec bad{0, 2'000'000'000};
    REQUIRE(result(ppoll(&entry, 1, &bad, nullptr)) == -EINVAL);
}

TEST_CASE("select reports a reset as readable and writable", "[poll]") {
    Pair p;
    set_linger(p.a, 0);
    p.a.close();
    await(p.b, 0);
    fd_set readable = set_of({p.b});
    fd_set writable = readable;
    fd_set urgent = readable;
    REQUIRE(select(p.b + 1, &readable, &writable, &urgent, nullptr) == 2);
}

TEST_CASE("a kernel descriptor wakes a poll that holds an idle connection", "[poll]") {
    const Pair p;
    const Fd counter(eventfd(0, 0));
    pollfd entries[] = {{p.b, POLLIN, 0}, {counter, POLLIN, 0}};
    Background waiter([&] { return poll(entries, 2, -1); });
    REQUIRE(waiter.blocked());
    eventfd_write(counter, 1);
    REQUIRE(waiter.get() == 1);
    REQUIRE(entries[1].revents == POLLIN);
}

TEST_CASE("a busy connection does not hide a kernel descriptor from poll", "[poll]") {
    const Pair p;
    const Fd counter(eventfd(0, 0));
    put(p.a, "x");
    await(p.b, POLLIN);
    pollfd entries[] = {{p.b, POLLIN, 0}, {counter, POLLIN, 0}};
    for (int i = 0; i < 1000; ++i) expect(poll(entries, 2, -1) == 1, "one ready entry");
    eventfd_write(counter, 1);
    sleep_ms(1);
    REQUIRE(poll(entries, 2, -1) == 2);
}

TEST_CASE("of two pollers, only the one whose event came wakes", "[poll][field]") {
    const Pair p;
    const std::size_t held = fill(p.a);
    Background writer([&] { return await(p.a, POLLOUT); });
    Background reader([&] { return await(p.a, POLLIN); });
    REQUIRE((writer.blocked() && reader.blocked()));
    put(p.b, "x");
    REQUIRE(reader.get() == POLLIN);
    REQUIRE(writer.blocked());
    take_pattern(p.b, held);
    REQUIRE(writer.get() == POLLOUT);
}

TEST_CASE("one byte wakes every poller, and one of several readers", "[poll]") {
    const Pair p;
    Background first_poller([&] { return await(p.b, POLLIN); });
    Background second_poller([&] { return await(p.b, POLLIN); });
    REQUIRE((first_poller.blocked() && second_poller.blocked()));
    put(p.a, "x");
    REQUIRE((first_poller.get() == POLLIN && second_poller.get() == POLLIN));
    take(p.b, 1);

    Background first([&] { return take(p.b, 1)[0]; });
    Background second([&] { return take(p.b, 1)[0]; });
    REQUIRE((first.blocked() && second.blocked()));
    put(p.a, "a");
    REQUIRE(eventually([&] { return first.done() != second.done(); }));
    put(p.a, "b");
    REQUIRE(first.get() + second.get() == 'a' + 'b');
}

TEST_CASE("after POLLOUT a blocking write of a page does not block", "[poll]") {
    const Pair p;
    std::size_t total = 0;
    while (events_now(p.a, POLLOUT) != 0) {
        put_pattern(p.a, 4096, total);
        total += 4096;
    }
    REQUIRE(total > 0);
    take_pattern(p.b, total);
}

TEST_CASE("poll takes a thousand entries", "[poll]") {
    const Pair p;
    const Pipe idle;
    std::vector<pollfd> entries(1000, {idle.out, POLLIN, 0});
    entries.push_back({p.b, POLLIN, 0});
    Background waiter([&] { return poll(entries.data(), entries.size(), -1); });
    REQUIRE(waiter.blocked());
    put(p.a, "x");
    REQUIRE(waiter.get() == 1);
    REQUIRE(entries.back().revents == POLLIN);
}

TEST_CASE("poll goes on reporting an unread byte while the peer closes", "[poll][one-host]") {
    const Pipe pipe;
    for (int round = 0; round < 20; ++round) {
        const Remote remote([](int fd) {
            put(fd, "x");
            sleep_ms(2);
            close(fd);
        });
        REQUIRE(await(remote.fd, POLLIN) == POLLIN);
        pollfd both[] = {{remote.fd, POLLIN, 0}, {pipe.in, POLLOUT, 0}};
        int count = 2;
        for (const std::int64_t end = now_ms() + 15; count == 2 && now_ms() < end;)
            count = poll(both, 2, 0);
        REQUIRE(count == 2);
    }
}

}  // namespace rs::test
