// What a signal handler or another thread does while a call waits.
#include <sys/sendfile.h>

#include <csetjmp>
#include <deque>
#include <list>
#include <set>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

int handlers_socket = -1;
int handlers_file = -1;
sigjmp_buf way_out;

int select_two(int first, int second, fd_set& ready) {
    FD_ZERO(&ready);
    FD_SET(first, &ready);
    FD_SET(second, &ready);
    return static_cast<int>(result(select(std::max(first, second) + 1, &ready, {}, {}, {})));
}

}  // namespace

TEST_CASE("a wait reports a socket once, while its lane ends", "[epoll][one-host]") {
    const Epoll set;
    std::atomic<bool> over{false};
    Background waiter([&] {
        long repeats = 0;
        for (epoll_event events[64]; !over;) {
            const auto count = must(epoll_wait(set.fd, events, 64, 0), "epoll_wait");
            std::set<int> seen;
            for (const epoll_event& event : std::span(events, count)) seen.insert(event.data.fd);
            repeats += count - std::ssize(seen);
        }
        return repeats;
    });
    for (int round = 0; round < 10; ++round) {
        std::deque<Pair> pairs(16);
        for (const Pair& p : pairs) set.add(p.b, EPOLLOUT);
        for (Pair& p : pairs) {
            p.a.close();
            sleep_ms(1);
        }
    }
    over = true;
    REQUIRE(waiter.get() == 0);
}

TEST_CASE("a wait outlasts its last lane, and then its set's number", "[epoll]") {
    Pair p;
    const Pipe pipe;
    const Pipe silent;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    set.add(pipe.out, EPOLLIN);
    Background waiter([&] { return set.wait_for(pipe.out, -1); });
    REQUIRE(waiter.blocked());
    REQUIRE(set.control(EPOLL_CTL_DEL, p.b) == 0);
    p.b.close();
    sleep_ms(glance_ms);
    const Fd copy(must(dup(set.fd), "dup"));
    must(dup2(silent.out, set.fd), "dup2");
    REQUIRE(write(pipe.in, "x", 1) == 1);
    REQUIRE(waiter.get() == EPOLLIN);
}

TEST_CASE("a cancelled waiter takes no wake-up with it", "[epoll][one-host]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    set_option(p.a, IPPROTO_TCP, TCP_NODELAY, 1);
    // Until the set is nested among its bells.
    for (int i = 0; i < 100; ++i) REQUIRE(set.wait_for(p.b, 1) == 0);
    const std::uint64_t pauses = info(p.a).pauses;
    for (int round = 0; round < 80; ++round) {
        Background cancelled([&]() -> long {
            for (epoll_event event{};;) epoll_wait(set.fd, &event, 1, -1);
        });
        REQUIRE(cancelled.blocked());
        Background other([&] { return set.wait_for(p.b); });
        REQUIRE(other.blocked());
        put(p.a, "x");
        REQUIRE(cancelled.cancel());
        REQUIRE(other.get() == EPOLLIN);
        REQUIRE(take(p.b, 1) == "x");
    }
    // A pause is what would make up for it, but a busy machine causes a few.
    REQUIRE(info(p.a).pauses - pauses < 5);
}

TEST_CASE("select takes a descriptor that is closed meanwhile for ready", "[poll]") {
    const bool closes_socket = GENERATE(false, true);
    Pair p;
    const Pipe pipe;
    Fd other(must(dup(pipe.out), "dup"));
    const int closed = closes_socket ? p.b : other;
    fd_set ready;
    Background waiter(
        [&, first = +p.b, second = +other] { return select_two(first, second, ready); });
    REQUIRE(waiter.blocked());
    (closes_socket ? p.b : other).close();
    REQUIRE(write(pipe.in, "x", 1) == 1);
    REQUIRE(waiter.get() > 0);
    REQUIRE(FD_ISSET(closed, &ready));
    REQUIRE(select_two(closed, p.a, ready) == -EBADF);
}

TEST_CASE("poll reads its array once, and its descriptors at each look", "[poll]") {
    const bool replaces = GENERATE(false, true);
    const Pair p(Start::leaves_lane);
    const Pipe pipe;
    const Pipe silent;
    pollfd both[] = {{p.b, POLLIN, 0}, {pipe.out, POLLIN, 0}};
    Background waiter([&] { return result(poll(both, 2, patience_ms)); });
    REQUIRE(waiter.blocked());
    if (replaces) must(dup2(silent.out, p.b), "dup2");
    if (!replaces) both[0] = {p.a, POLLOUT, 0};
    REQUIRE(write(pipe.in, "x", 1) == 1);
    REQUIRE(waiter.get() == 1);
    REQUIRE((both[0].revents == 0 && both[1].revents == POLLIN));
}

TEST_CASE("a restarted read finds what the handler has done to its descriptor", "[signals]") {
    const bool replaces = GENERATE(false, true);
    const Pair p(Start::leaves_lane);
    const Fd null(must(open("/dev/null", O_RDONLY), "open"));
    handlers_socket = p.b;
    handlers_file = replaces ? +null : -1;
    const auto handler = [](int) {
        handlers_file >= 0 ? dup2(handlers_file, handlers_socket)
                           : fcntl(handlers_socket, F_SETFL, O_NONBLOCK);
    };
    set_handler(SIGUSR1, handler, SA_RESTART);
    char byte = 0;
    Background reader([&] { return result(read(p.b, &byte, 1)); });
    REQUIRE(reader.blocked());
    reader.signal(SIGUSR1);
    REQUIRE(reader.get() == (replaces ? 0 : -EAGAIN));
}

TEST_CASE("a call that has moved something is not restarted", "[signals]") {
    const std::string call = GENERATE("sendfile", "sendmmsg", "recvmmsg");
    CAPTURE(call);
    const Pair p(Start::leaves_lane);
    const Fd file(must(memfd_create("file", 0), "memfd_create"));
    must(ftruncate(file, 64 << 20), "ftruncate");
    std::string bytes(call == "recvmmsg" ? 1 : 64 << 10, 'x');
    iovec piece{bytes.data(), bytes.size()};
    std::vector<mmsghdr> messages(1000, {message_of(&piece, 1), 0});
    put(p.b, "x");
    catch_signal(SIGUSR1, SA_RESTART);
    Background caller([&] {
        if (call == "sendfile") return result(sendfile(p.a, file, nullptr, 64 << 20));
        if (call == "sendmmsg") return result(sendmmsg(p.a, messages.data(), 1000, 0));
        return result(recvmmsg(p.a, messages.data(), 1000, 0, nullptr));
    });
    REQUIRE(caller.blocked());
    sleep_ms(300);  // past a pause
    caller.signal(SIGUSR1);
    REQUIRE(caller.get() > 0);
}

TEST_CASE("a signal that only a wait's mask admits gets past a busy peer", "[signals][one-host]") {
    Remote remote(echo);
    set_option(remote.fd, IPPROTO_TCP, TCP_NODELAY, 1);
    catch_signal(SIGUSR1);
    sigset_t blocked;
    sigset_t open;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &blocked, &open);
    const auto round_trip = [&] {
        put(remote.fd, "x");
        pollfd answer{remote.fd, POLLIN, 0};
        ppoll(&answer, 1, nullptr, &open);
        take(remote.fd, 1);
    };
    int late = 0;
    for (int signal = 1; signal <= 20; ++signal) {
        for (int i = 0; i < 1000; ++i) round_trip();
        raise(SIGUSR1);
        for (int i = 0; i < 2000 && signals_caught() < signal; ++i) round_trip();
        late += signals_caught() < signal ? 1 : 0;
        if (signals_caught() < signal) sigsuspend(&open);
    }
    // On one CPU the answer may always be there first, and Linux then holds the signal back too.
    if (lane_expected()) REQUIRE(late < 10);
}

TEST_CASE("jumps out of poll and select leave no memory behind", "[signals][one-host]") {
    const Start start = GENERATE(Start::on_lane, Start::unpromoted);
    const Pair p(start);
    const Pipe pipe;
    std::list<Fd> copies;
    std::vector<pollfd> requests{{p.b, POLLIN, 0}};
    for (int i = 0; i < 500; ++i)
        requests.push_back({copies.emplace_back(dup(pipe.out)), POLLIN, 0});
    set_handler(SIGUSR1, [](int) { siglongjmp(way_out, 1); });
    sigset_t blocked;
    sigset_t open;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &blocked, &open);
    const auto jump = [&](bool by_select) {
        fd_set all;
        FD_ZERO(&all);
        for (const pollfd& request : requests) FD_SET(request.fd, &all);
        raise(SIGUSR1);
        if (sigsetjmp(way_out, 1) != 0) return;
        by_select ? pselect(FD_SETSIZE, &all, nullptr, nullptr, nullptr, &open)
                  : ppoll(requests.data(), requests.size(), nullptr, &open);
    };
    const long before = anonymous_kib();
    for (int i = 0; i < 2000; ++i) jump(i % 2 == 0);
    REQUIRE(anonymous_kib() - before < 1024);
    pthread_sigmask(SIG_SETMASK, &open, nullptr);
}

TEST_CASE("a full socket owes an edge, also after a small write and a pause", "[epoll][one-host]") {
    const Pair p(Start::leaves_lane);
    set_nonblocking(p.a);
    const Epoll set;
    set.add(p.a, EPOLLOUT | EPOLLET);
    REQUIRE(set.wait_for(p.a) == EPOLLOUT);
    const std::string bytes(64 << 10, 'x');
    long sent = 0;
    for (ssize_t count = 0; (count = write(p.a, bytes.data(), bytes.size())) > 0;) sent += count;
    take(p.b, 20000);
    sent += std::max(try_send(p.a), 0L);
    sleep_ms(300);
    Background waiter([&] { return set.wait_for(p.a); });
    sleep_ms(glance_ms);
    take(p.b, sent - 20000);
    REQUIRE(waiter.get() == EPOLLOUT);
}

}  // namespace rs::test
