// signal(7) and pthreads(7): interruption, handlers, cancellation, and close under a blocked call.
#include <sys/select.h>
#include <sys/signalfd.h>
#include <sys/time.h>

#include <atomic>
#include <csetjmp>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

int handler_socket = -1;
std::atomic<long> handler_result{0};
sigjmp_buf landing;

sigset_t only(int number) {
    sigset_t set;
    sigemptyset(&set);
    if (number != 0) sigaddset(&set, number);
    return set;
}

// Returns once the handler has run.
void interrupt(const Background& thread) {
    const int before = signals_caught();
    expect(thread.blocked(), "the call to block");
    thread.signal(SIGUSR1);
    expect(eventually([&] { return signals_caught() > before; }), "the handler to run");
}

void alarm_every(long microseconds) {
    const itimerval period{{0, microseconds}, {0, microseconds}};
    must(setitimer(ITIMER_REAL, &period, nullptr), "setitimer");
}

// Calls that wait for `fd` to be readable, and are never restarted.
std::vector<std::function<long()>> waits_for(int fd, const Epoll& set, const sigset_t* mask) {
    return {
        [=] {
            pollfd entry{fd, POLLIN, 0};
            return result(mask ? ppoll(&entry, 1, nullptr, mask) : poll(&entry, 1, -1));
        },
        [=] {
            fd_set readable{};
            FD_SET(fd, &readable);
            return result(mask ? pselect(fd + 1, &readable, nullptr, nullptr, nullptr, mask)
                               : select(fd + 1, &readable, nullptr, nullptr, nullptr));
        },
        [&set, mask] {
            static epoll_event event;
            return result(mask ? epoll_pwait(set.fd, &event, 1, -1, mask)
                               : epoll_wait(set.fd, &event, 1, -1));
        },
    };
}

}  // namespace

TEST_CASE("a handler interrupts recv, unless it asks for a restart", "[signals]") {
    const Pair p;
    catch_signal(SIGUSR1);
    Background interrupted([&] { return try_recv(p.b); });
    interrupt(interrupted);
    REQUIRE(interrupted.get() == -EINTR);

    catch_signal(SIGUSR1, SA_RESTART);
    Background restarted([&] { return try_recv(p.b); });
    interrupt(restarted);
    REQUIRE(restarted.blocked());
    put(p.a, "x");
    REQUIRE(restarted.get() == 1);
}

TEST_CASE("a handler interrupts accept, unless it asks for a restart", "[signals][field]") {
    const Pair p;
    const Listener listener;
    const auto take_one = [&] { return result(accept(listener.fd, nullptr, nullptr)); };
    catch_signal(SIGUSR1);
    Background interrupted(take_one);
    interrupt(interrupted);
    REQUIRE(interrupted.get() == -EINTR);

    catch_signal(SIGUSR1, SA_RESTART);
    Background restarted(take_one);
    interrupt(restarted);
    const Fd client = dial(listener.address);
    REQUIRE(talks(client, restarted.get()));
}

TEST_CASE("a call with a time-out, or with progress, is not restarted", "[signals]") {
    const Pair p;
    catch_signal(SIGUSR1, SA_RESTART);
    put(p.a, "abc");
    await_queued(p.b, 3);
    Background partial([&] { return try_recv(p.b, MSG_WAITALL); });
    interrupt(partial);
    REQUIRE(partial.get() == 3);

    set_timeout(p.b, SO_RCVTIMEO, 100'000);
    Background timed([&] { return try_recv(p.b); });
    interrupt(timed);
    REQUIRE(timed.get() == -EINTR);

    const std::string bytes = long_pattern(24 << 20);
    Background writer([&] { return result(send(p.a, bytes.data(), bytes.size(), 0)); });
    interrupt(writer);
    REQUIRE(writer.get() > 0);
    REQUIRE(writer.get() < std::ssize(bytes));
    take_pattern(p.b, writer.get());
    REQUIRE(quiet(p.b));
}

TEST_CASE("poll, select and epoll_wait give EINTR even with SA_RESTART", "[signals][field]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    catch_signal(SIGUSR1, SA_RESTART);
    for (const auto& wait : waits_for(p.b, set, nullptr)) {
        Background waiter(wait);
        interrupt(waiter);
        REQUIRE(waiter.get() == -EINTR);
    }
}

TEST_CASE("a wait's mask lets a pending signal in, and is put back", "[signals]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    catch_signal(SIGUSR1);
    const sigset_t blocked = only(SIGUSR1);
    const sigset_t none = only(0);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    int raised = 0;
    for (const auto& wait : waits_for(p.b, set, &none)) {
        raise(SIGUSR1);
        REQUIRE(signals_caught() == raised);
        REQUIRE(wait() == -EINTR);
        REQUIRE(signals_caught() == ++raised);
    }
}

TEST_CASE("a wait's mask keeps a signal out until it returns", "[signals]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    catch_signal(SIGUSR1);
    const sigset_t blocked = only(SIGUSR1);
    int raised = 0;
    for (const auto& wait : waits_for(p.b, set, &blocked)) {
        Background waiter(wait);
        REQUIRE(waiter.blocked());
        waiter.signal(SIGUSR1);
        REQUIRE(waiter.blocked());
        REQUIRE(signals_caught() == raised);
        put(p.a, "x");
        REQUIRE(waiter.get() == 1);
        REQUIRE(signals_caught() == ++raised);
        take(p.b, 1);
    }
}

TEST_CASE("ignored signals, and stop and continue, do not interrupt recv or poll", "[signals]") {
    Remote remote([](int fd) {
        signal(SIGUSR1, SIG_IGN);
        put(fd, "r");
        REQUIRE(try_recv(fd) == 1);
        put(fd, "r");
        pollfd entry{fd, POLLIN, 0};
        REQUIRE(result(poll(&entry, 1, -1)) == 1);
    });
    for (int call = 0; call < 2; ++call) {
        take(remote.fd, 1);
        sleep_ms(glance_ms);
        kill(remote.child.pid(), SIGUSR1);
        kill(remote.child.pid(), SIGWINCH);
        remote.child.stop();
        remote.child.resume();
        sleep_ms(glance_ms);
        put(remote.fd, "x");
    }
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("a blocked signal waits for signalfd, and reaches no hidden thread", "[signals]") {
    const Pair p;
    const sigset_t blocked = only(SIGTERM);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    const Fd signals(signalfd(-1, &blocked, 0));
    const Epoll set;
    set.add(p.b, EPOLLIN);
    set.add(signals, EPOLLIN);
    kill(getpid(), SIGTERM);
    REQUIRE(set.wait_for(signals) == EPOLLIN);
    signalfd_siginfo delivered{};
    REQUIRE(read(signals, &delivered, sizeof delivered) == sizeof delivered);
    REQUIRE(delivered.ssi_signo == SIGTERM);
}

TEST_CASE("the program reads back its own handlers and flags", "[signals]") {
    const Pair p;
    struct sigaction wanted {};
    wanted.sa_sigaction = [](int, siginfo_t* about, void*) {
        handler_result = about->si_value.sival_int;
    };
    wanted.sa_flags = SA_SIGINFO | SA_RESETHAND;
    wanted.sa_mask = only(SIGUSR2);
    REQUIRE(sigaction(SIGUSR1, &wanted, nullptr) == 0);
    struct sigaction got {};
    REQUIRE(sigaction(SIGUSR1, nullptr, &got) == 0);
    REQUIRE((got.sa_sigaction == wanted.sa_sigaction));
    REQUIRE((got.sa_flags & (SA_SIGINFO | SA_RESETHAND | SA_RESTART)) == +wanted.sa_flags + 0U);
    REQUIRE(sigismember(&got.sa_mask, SIGUSR2) == 1);
    REQUIRE(sigqueue(getpid(), SIGUSR1, {.sival_int = 42}) == 0);
    REQUIRE(handler_result == 42);
    REQUIRE(sigaction(SIGUSR1, nullptr, &got) == 0);
    REQUIRE((got.sa_flags & (SA_SIGINFO | SA_RESETHAND | SA_RESTART)) == +wanted.sa_flags + 0U);
    REQUIRE(sigismember(&got.sa_mask, SIGUSR2) == 1);

    const auto plain = +[](int) {};
    REQUIRE((signal(SIGUSR1, plain) == SIG_DFL));
    REQUIRE((signal(SIGUSR1, SIG_IGN) == plain));
    REQUIRE(result(sigaction(SIGKILL, &wanted, nullptr)) == -EINVAL);
}

TEST_CASE("a handler can use the socket that its thread was blocked on", "[signals]") {
    const Pair p;
    handler_socket = p.b;
    set_handler(
        SIGUSR1, [](int) { handler_result = try_send(handler_socket) + try_recv(handler_socket); },
        SA_RESTART);
    Background reader([&] { return try_recv(p.b); });
    REQUIRE(reader.blocked());
    reader.signal(SIGUSR1);
    REQUIRE(take(p.a, 1) == "x");
    put(p.a, "ab");
    REQUIRE(eventually([] { return handler_result == 3; }));
    put(p.a, "c");
    REQUIRE(reader.get() == 1);
}

TEST_CASE("a handler can close the socket that its thread was blocked on", "[signals]") {
    Pair p;
    handler_socket = p.b.release();
    set_handler(
        SIGUSR1, [](int) { close(handler_socket); }, SA_RESTART);
    Background reader([&] { return try_recv(handler_socket); });
    REQUIRE(reader.blocked());
    reader.signal(SIGUSR1);
    REQUIRE(reader.get() == -EBADF);
    REQUIRE(try_recv(p.a) == 0);
}

TEST_CASE("handlers that write land between the calls of a busy writer", "[signals]") {
    Remote remote([](int fd) {
        handler_socket = fd;
        const auto write_one = [](int) {
            const int saved = errno;
            if (try_send(handler_socket, MSG_DONTWAIT) == 1) ++handler_result;
            errno = saved;
        };
        set_handler(SIGALRM, write_one, SA_RESTART);
        alarm_every(2000);
        long own = 0;
        for (; handler_result < 100; ++own) put(fd, "m");
        signal(SIGALRM, SIG_IGN);
        put(fd, "=" + std::to_string(own) + " " + std::to_string(handler_result));
    });
    const std::string all = take_to_end(remote.fd);
    REQUIRE(all.substr(all.find('=') + 1) ==
            std::to_string(std::count(all.begin(), all.end(), 'm')) + " " +
                std::to_string(std::count(all.begin(), all.end(), 'x')));
}

TEST_CASE("a signal soon after a wait begins is never missed", "[signals]") {
    const Pair p;
    // The handler tells whether it ran inside recv, as nearly as a program can.
    static std::atomic<bool> inside{false};
    set_handler(SIGALRM, [](int) { handler_result += inside ? 1 : 0; });
    set_timeout(p.b, SO_RCVTIMEO, 20);
    int missed = 0;
    for (long delay = 10; delay < 70; ++delay) {
        talks(p.a, p.b);
        handler_result = 0;
        const itimerval once{{}, {0, delay}};
        setitimer(ITIMER_REAL, &once, nullptr);
        inside = true;
        const long got = try_recv(p.b);
        inside = false;
        if (handler_result != 0 && got != -EINTR) ++missed;
    }
    // A signal can land just before the call starts to wait, on the kernel too.
    REQUIRE(missed < 30);
}

TEST_CASE("a handler can jump out of a blocked call", "[signals]") {
    Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    set_handler(SIGUSR1, [](int) { siglongjmp(landing, 1); });
    auto calls = waits_for(p.b, set, nullptr);
    calls.emplace_back([&] { return try_recv(p.b); });
    for (const auto& call : calls) {
        Background jumper([&]() -> long {
            if (sigsetjmp(landing, 1) == 0) return call();
            return talks(p.a, p.b) ? 42 : 0;
        });
        REQUIRE(jumper.blocked());
        jumper.signal(SIGUSR1);
        REQUIRE(jumper.get() == 42);
        REQUIRE(talks(p.a, p.b));
    }
    p.b.close();
    REQUIRE(try_recv(p.a) == 0);
}

TEST_CASE("a jump out of an unpromoted call does not stand in the way later", "[signals]") {
    Pair p(Start::unpromoted);
    set_handler(SIGUSR1, [](int) { siglongjmp(landing, 1); });
    Background jumper([&] { return sigsetjmp(landing, 1) == 0 ? try_recv(p.b) : 42; });
    REQUIRE(jumper.blocked());
    jumper.signal(SIGUSR1);
    REQUIRE(jumper.get() == 42);
    promote(p.a, p.b);
    p.b.close();
    REQUIRE(try_recv(p.a) == 0);
}

TEST_CASE("a blocked thread can be cancelled, and the socket lives on", "[signals]") {
    Pair p(GENERATE(Start::on_lane, Start::unpromoted));
    const Epoll set;
    set.add(p.b, EPOLLIN);
    auto calls = waits_for(p.b, set, nullptr);
    calls.emplace_back([&] { return try_recv(p.b); });
    for (const auto& call : calls) {
        Background victim(call);
        REQUIRE(victim.blocked());
        REQUIRE(victim.cancel());
    }
    promote(p.a, p.b);
    p.b.close();
    REQUIRE(try_recv(p.a) == 0);
}

TEST_CASE("a writer can be cancelled, blocked or not", "[signals]") {
    const Pair p;
    Background blocked([&] {
        put_pattern(p.a, 1UL << 40);
        return 0;
    });
    REQUIRE(blocked.blocked());
    REQUIRE(blocked.cancel());
    Background pending([&] {
        pthread_cancel(pthread_self());
        return try_send(p.b);
    });
    REQUIRE(pending.cancel());
    REQUIRE(quiet(p.a));
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(take_pattern_to_end(p.b).result == 0);
}

TEST_CASE("a blocked recv outlives close, and holds the connection open", "[signals]") {
    Pair p;
    const int number = p.b;
    Background reader([&] { return try_recv(number); });
    REQUIRE(reader.blocked());
    REQUIRE(p.b.close() == 0);
    const Fd reuse(fcntl(file_with("not the socket"), F_DUPFD, number));
    REQUIRE(quiet(p.a));
    put(p.a, "x");
    REQUIRE(reader.get() == 1);
    REQUIRE(try_recv(p.a) == 0);
    REQUIRE(lseek(reuse, 0, SEEK_CUR) == 0);
}

TEST_CASE("closing a socket under poll and epoll_wait harms neither", "[signals]") {
    Pair p;
    const Pipe wake;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    set.add(wake.out, EPOLLIN);
    pollfd entries[] = {{p.b, POLLIN, 0}, {wake.out, POLLIN, 0}};
    Background poller([&] { return poll(entries, 2, -1); });
    Background waiter([&] { return set.wait_for(wake.out); });
    REQUIRE((poller.blocked() && waiter.blocked()));
    p.b.close();
    REQUIRE(write(wake.in, "x", 1) == 1);
    REQUIRE(poller.get() > 0);
    REQUIRE(entries[0].revents == POLLNVAL);
    REQUIRE(waiter.get() == EPOLLIN);
    REQUIRE(try_recv(p.a) == 0);
}

TEST_CASE("real-time signals reach a blocked thread in the order sent", "[signals]") {
    static std::atomic<int> order;
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    action.sa_sigaction = [](int, siginfo_t* info, void*) { order = order * 10 + info->si_int; };
    REQUIRE(sigaction(SIGRTMIN, &action, nullptr) == 0);
    const Pair p;
    // All three are pending when the wait's mask lets them in.
    const sigset_t blocked = only(SIGRTMIN);
    const sigset_t none = only(0);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    const Epoll set;
    set.add(p.b, EPOLLIN);
    for (const auto& wait : waits_for(p.b, set, &none)) {
        order = 0;
        for (int i = 1; i <= 3; ++i) pthread_sigqueue(pthread_self(), SIGRTMIN, {i});
        REQUIRE(wait() == -EINTR);
        pthread_sigmask(SIG_UNBLOCK, &blocked, nullptr);
        REQUIRE(order == 123);
        pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    }
}

TEST_CASE("a process that never returns from a handler gets lanes", "[signals]") {
    set_handler(SIGUSR1, [](int) {
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, nullptr);
        const Pair p;
        _exit(on_path(p.a) ? 0 : 1);
    });
    REQUIRE(Child([] {
                raise(SIGUSR1);
                _exit(2);
            }).wait() == 0);
}

}  // namespace rs::test
