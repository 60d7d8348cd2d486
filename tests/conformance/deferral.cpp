// Signals that come at awkward moments: during a fork, together, or past their limit.
#include <ucontext.h>

#include <atomic>
#include <csetjmp>
#include <optional>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// Holds stdio's list of streams, which fork needs, while it runs `job`.
void with_streams_locked(const std::function<void()>& job) {
    const cookie_io_functions_t calls{nullptr,
                                      [](void* cookie, const char* /*bytes*/, std::size_t size) {
                                          (*static_cast<const std::function<void()>*>(cookie))();
                                          return static_cast<ssize_t>(size);
                                      },
                                      nullptr, nullptr};
    FILE* stream = fopencookie(const_cast<std::function<void()>*>(&job), "w", calls);
    std::fputc('x', stream);
    std::fflush(nullptr);
    std::fclose(stream);
}

long fork_and_reap() {
    const pid_t child = must(fork(), "fork");
    if (child == 0) _exit(0);
    return Child(child).wait();
}

[[gnu::noinline]] void jump_from_a_dirty_stack(std::jmp_buf& target) {
    volatile char junk[16384];
    for (volatile char& byte : junk) byte = 0x41;
    std::longjmp(target, 1);  // NOLINT(cert-err52-cpp)
}

}  // namespace

// Loading rdma-core needs stdio too.
TEST_CASE("a fork that waits for stdio holds up no handler and no connection",
          "[signals][one-host]") {
    catch_signal(SIGUSR1, SA_RESTART);
    const Pair p(Start::unpromoted);
    std::optional<Background> forker;
    bool was_handled = false;
    with_streams_locked([&] {
        expect(forker.emplace(fork_and_reap).blocked(), "the fork to wait");
        forker->signal(SIGUSR1);
        was_handled = eventually([] { return signals_caught() == 1; });
        promote(p.a, p.b);
    });
    REQUIRE(was_handled);
    REQUIRE((forker && forker->get() == 0));
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("a connection that is made while a fork waits is the child's too",
          "[signals][one-host]") {
    std::optional<Pair> earlier;
    if (GENERATE(false, true)) earlier.emplace(Start::unpromoted);
    Child program([] {
        std::optional<Pair> p;
        std::optional<Epoll> set;
        const Gate parent_has_closed;
        std::optional<Background> forker;
        const auto child = [&] {
            parent_has_closed.wait();
            const bool works = set->wait_for(p->b) == EPOLLIN && take(p->b, 1) == "x";
            _exit(works ? 0 : 1);
        };
        with_streams_locked([&] {
            forker.emplace([&] {
                const pid_t pid = must(fork(), "fork");
                if (pid == 0) child();
                return long{pid};
            });
            expect(forker->blocked(), "the fork to wait");
            set.emplace();
            set->add(p.emplace(Start::unpromoted).b, EPOLLIN);
        });
        Child heir(static_cast<pid_t>(forker->get()));
        for (int i = 0; i < 50; ++i, sleep_ms(1))
            REQUIRE((talks(p->a, p->b) && set->wait_for(p->b, 0) == 0));
        put(p->a, "x");
        p->b.close();
        parent_has_closed.open();
        REQUIRE(heir.wait() == 0);
        REQUIRE(try_recv(p->a) == 0);
    });
    REQUIRE(program.wait() == 0);
}

TEST_CASE("a handler that runs as a child is born writes as the child", "[signals]") {
    static int socket_to_write;
    set_handler(SIGUSR1, [](int) { _exit(write(socket_to_write, "c", 1) == 1 ? 0 : 1); });
    for (int round = 0; round < 10; ++round) {
        const Pair p(Start::leaves_lane);
        socket_to_write = p.a;
        put(p.a, "<");
        const pid_t child = must(fork(), "fork");
        if (child == 0) sleep_forever();
        kill(child, SIGUSR1);
        REQUIRE(Child(child).wait() == 0);
        put(p.a, ">");
        REQUIRE(take(p.b, 3) == "<c>");
    }
}

TEST_CASE("signals that a wait lets in together keep their order, and are blocked again",
          "[signals]") {
    constexpr int numbers = 6;
    static int orders[numbers];
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int number, siginfo_t* info, void*) {
        orders[number - SIGRTMIN] = orders[number - SIGRTMIN] * 10 + info->si_int;
    };
    const Pair p;
    sigset_t none;
    sigemptyset(&none);
    sigset_t blocked = none;
    for (int i = 0; i < numbers; ++i) {
        sigaddset(&blocked, SIGRTMIN + i);
        must(sigaction(SIGRTMIN + i, &action, nullptr), "sigaction");
    }
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    for (int i = 0; i < 3 * numbers; ++i)
        pthread_sigqueue(pthread_self(), SIGRTMIN + i % numbers, {1 + i / numbers});
    pollfd entry{p.b, POLLIN, 0};
    REQUIRE(result(ppoll(&entry, 1, nullptr, &none)) == -EINTR);
    sigset_t afterwards;
    pthread_sigmask(SIG_UNBLOCK, &blocked, &afterwards);
    for (int i = 0; i < numbers; ++i) {
        CHECK(sigismember(&afterwards, SIGRTMIN + i) == 1);
        CHECK(orders[i] == 123);
    }
}

TEST_CASE("a timer's signal is handled when no other could be queued", "[signals]") {
    const Pair p;
    catch_signal(SIGRTMIN);
    sigevent event{};
    event.sigev_signo = SIGRTMIN;
    timer_t timer{};
    must(timer_create(CLOCK_MONOTONIC, &event, &timer), "timer_create");
    set_limit(RLIMIT_SIGPENDING, 0);
    const itimerspec often{{0, 20'000'000}, {0, 20'000'000}};
    must(timer_settime(timer, 0, &often, nullptr), "timer_settime");
    for (int i = 0; i < 3; ++i) {
        const int before = signals_caught();
        REQUIRE(try_recv(p.b) == -EINTR);
        REQUIRE(signals_caught() > before);
    }
    timer_delete(timer);
}

TEST_CASE("a fault's signal interrupts like any other when a thread sends it", "[signals]") {
    const int number = GENERATE(SIGTRAP, SIGBUS, SIGSEGV, SIGFPE, SIGILL, SIGSYS);
    CAPTURE(number);
    const Pair p;
    catch_signal(number);
    Background reader([&] { return try_recv(p.b); });
    REQUIRE(reader.blocked());
    reader.signal(number);
    REQUIRE(reader.get() == -EINTR);
}

TEST_CASE("a handler can leave an unpromoted call for another context", "[signals]") {
    static ucontext_t back;
    static ucontext_t left;
    static volatile bool has_fired;
    has_fired = false;
    if (GENERATE(false, true)) {
        set_handler(SIGUSR1, [](int) { has_fired = true, setcontext(&back); });
    } else {
        set_handler(SIGUSR1, [](int) { has_fired = true, swapcontext(&left, &back); });
    }
    const Pair p(Start::unpromoted);
    Background reader([&] {
        getcontext(&back);
        if (!has_fired) return try_recv(p.b);
        std::jmp_buf target;
        if (setjmp(target) == 0) jump_from_a_dirty_stack(target);  // NOLINT(cert-err52-cpp)
        return 42L;
    });
    REQUIRE(reader.blocked());
    reader.signal(SIGUSR1);
    REQUIRE(reader.get() == 42);
    promote(p.a, p.b);
}

TEST_CASE("a write that a handler leaves and resumes is not overtaken", "[signals][one-host]") {
    static ucontext_t handler;
    static ucontext_t other;
    static std::function<void()> meanwhile;
    static std::vector<char> stack(1 << 20);
    set_handler(
        SIGUSR1,
        [](int) {
            getcontext(&other);
            other.uc_stack = {stack.data(), 0, stack.size()};
            other.uc_link = &handler;
            makecontext(
                &other, [] { meanwhile(); }, 0);
            swapcontext(&handler, &other);
        },
        SA_RESTART);
    const Pair p(Start::unpromoted);
    // Behind the library's back, so that the socket is full and yet not promoted.
    std::size_t filled = 0;
    for (long count = 1; count > 0; filled += std::max(count, 0L), sleep_ms(count < 65536 ? 50 : 0))
        count = unseen_call(SYS_sendto, p.a, word(stack.data()), 65536, MSG_DONTWAIT);
    const Gate has_left;
    const Gate may_resume;
    meanwhile = [&] { has_left.open(), may_resume.wait(); };
    Background writer([&] { return try_send(p.a); });
    REQUIRE(writer.blocked());
    writer.signal(SIGUSR1);
    has_left.wait();
    take(p.b, filled);
    for (int i = 0; i < 50; ++i, sleep_ms(1)) REQUIRE(talks(p.a, p.b));
    may_resume.open();
    REQUIRE(writer.get() == 1);
    take(p.b, 1);
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("a close that is cancelled leaves the connection as it was", "[signals]") {
    Pair p;
    put(p.a, "unread");
    await_queued(p.b, 6);
    Background closer([&] {
        pthread_cancel(pthread_self());
        return close(p.b);
    });
    REQUIRE(!closer.blocked());
    closer.cancel();
    REQUIRE(take(p.b, 6) == "unread");
    p.b.close();
    REQUIRE(try_recv(p.a) == 0);
}

}  // namespace rs::test
