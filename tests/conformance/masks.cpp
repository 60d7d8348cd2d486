// Signals at the edges of a wait.
#include <sys/time.h>

#include <chrono>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

sigset_t mask_of(bool all) {
    sigset_t mask;
    all ? sigfillset(&mask) : sigemptyset(&mask);
    return mask;
}

void leave_pending(int number) {
    sigset_t mask = mask_of(false);
    sigaddset(&mask, number);
    must(sigprocmask(SIG_BLOCK, &mask, nullptr), "sigprocmask");
    must(raise(number), "raise");
}

}  // namespace

TEST_CASE("epoll_wait with no time to wait takes no notice of signals", "[signals]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    epoll_event event{};
    catch_signal(SIGALRM);
    SECTION("that come meanwhile") {
        const itimerval period{{0, 1000}, {0, 1000}};
        must(setitimer(ITIMER_REAL, &period, nullptr), "setitimer");
        long count = 0;
        while (count == 0 && signals_caught() < 50)
            count = result(epoll_wait(set.fd, &event, 1, 0));
        const itimerval never{};
        must(setitimer(ITIMER_REAL, &never, nullptr), "setitimer");
        REQUIRE(count == 0);
    }
    SECTION("that its mask lets in") {
        const sigset_t none = mask_of(false);
        const int before = signals_caught();
        leave_pending(SIGALRM);
        REQUIRE(epoll_pwait(set.fd, &event, 1, 0, &none) == 0);
        REQUIRE(signals_caught() == before);
    }
}

TEST_CASE("each ppoll with no time to wait lets a pending signal in", "[signals]") {
    const Pair p;
    const sigset_t none = mask_of(false);
    const timespec at_once{};
    catch_signal(SIGUSR1);
    for (int round = 0; round < 300; ++round) {
        pollfd entry{p.b, POLLIN, 0};
        leave_pending(SIGUSR1);
        REQUIRE(result(ppoll(&entry, 1, &at_once, &none)) == -EINTR);
    }
    REQUIRE(signals_caught() == 300);
}

TEST_CASE("a wait that masks a signal does not keep it from another thread",
          "[signals][one-host]") {
    const Pipe wake;
    static int bell;
    bell = wake.in;
    set_handler(SIGUSR1, [](int) { must(write(bell, "s", 1), "write"); });
    const Remote remote([](int fd) {
        for (char byte = 0; read(fd, &byte, 1) == 1;) {
            if (byte != 'k') {
                put(fd, "e");
                continue;
            }
            // Until the wait has begun, and not until it sleeps.
            const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(3);
            while (std::chrono::steady_clock::now() < end) continue;
            kill(getppid(), SIGUSR1);
        }
    });
    const Background other([]() -> long { sleep_forever(); });
    const sigset_t all = mask_of(true);
    const timespec patience{patience_ms / 1000, 0};
    for (int round = 0; round < 100; ++round) {
        pollfd both[] = {{remote.fd, POLLIN, 0}, {wake.out, POLLIN, 0}};
        for (int i = 0; i < 20; ++i) {
            put(remote.fd, "e");
            REQUIRE(take(remote.fd, 1) == "e");
        }
        put(remote.fd, "k");
        REQUIRE(ppoll(both, 2, &patience, &all) == 1);
        char byte = 0;
        REQUIRE(read(wake.out, &byte, 1) == 1);
    }
}

TEST_CASE("a dead child's EOF comes ahead of its SIGCHLD", "[signals][one-host]") {
    const bool polls = GENERATE(false, true);
    for (int round = 0; round < 40; ++round) {
        const Remote remote([](int /*fd*/) {
            sleep_ms(5);
            raise(SIGKILL);
        });
        catch_signal(SIGCHLD);
        pollfd entry{remote.fd, POLLIN, 0};
        if (polls) REQUIRE(result(poll(&entry, 1, patience_ms)) == 1);
        REQUIRE(try_recv(remote.fd) == 0);
        REQUIRE(eventually([&] { return is_in_state(remote.child.pid(), 'Z'); }));
        set_handler(SIGCHLD, SIG_DFL);
    }
}

TEST_CASE("a signal that a mask has let in is handled, or left to any thread",
          "[signals][one-host]") {
    const Listener listener;
    Child waiter([&] {
        const Fd fd = dial(listener.address);
        catch_signal(SIGUSR1);
        const sigset_t all = mask_of(true);
        const sigset_t none = mask_of(false);
        must(sigprocmask(SIG_BLOCK, &all, nullptr), "sigprocmask");
        follow_promotion(fd);
        pollfd entry{fd, POLLIN, 0};
        ppoll(&entry, 1, nullptr, &none);
        const timespec at_once{};
        Background other([&] { return sigtimedwait(&all, nullptr, &at_once); });
        REQUIRE((other.get() == SIGUSR1 || signals_caught() == 1));
    });
    const Fd fd = listener.accept();
    lead_promotion(fd);
    sleep_ms(glance_ms);
    waiter.stop();
    put(fd, "x");
    must(kill(waiter.pid(), SIGUSR1), "kill");
    waiter.resume();
    REQUIRE(waiter.wait() == 0);
}

}  // namespace rs::test
