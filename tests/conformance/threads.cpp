// Threads that end by any means, or have little stack.
#include <sys/select.h>
#include <sys/sendfile.h>
#include <threads.h>
#include <ucontext.h>

#include <atomic>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// Plain data and functions, so that only the library's frames lie in the way of an unwinding.
struct Work {
    int fd;
    int set;
    int kind;
    bool cancels_at_once;
    std::atomic<bool> started;
};
constexpr int kinds_of_call = 7;
char block[64 << 10];

void make_call(const Work& work) {
    pollfd entry{work.fd, POLLIN, 0};
    fd_set readable{};
    FD_SET(work.fd, &readable);
    epoll_event event{};
    if (work.kind == 0) recv(work.fd, block, 1, 0);
    if (work.kind == 1) poll(&entry, 1, -1);
    if (work.kind == 2) select(work.fd + 1, &readable, nullptr, nullptr, nullptr);
    if (work.kind == 3) epoll_wait(work.set, &event, 1, -1);
    if (work.kind == 4) send(work.fd, block, 100, 0);
    if (work.kind == 5) epoll_wait(work.set, &event, 1, 0);
    if (work.kind == 6) poll(&entry, 1, 0);
}

void* call_for_ever(void* argument) {
    Work& work = *static_cast<Work*>(argument);
    // NOLINTNEXTLINE(cert-pos47-c,concurrency-thread-canceltype-asynchronous)
    if (work.cancels_at_once) pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
    work.started = true;
    for (;;) make_call(work);
}

// The connection must work afterwards.
bool survives_endings(bool cancels_at_once, const std::function<void(pthread_t)>& end) {
    Remote remote([](int fd) {
        take_to_end(fd);
        put(fd, "all");
    });
    const Epoll set;
    set.add(remote.fd, EPOLLIN);
    for (int round = 0; round < 10 * kinds_of_call; ++round) {
        Work work{remote.fd, set.fd, round % kinds_of_call, cancels_at_once, false};
        pthread_t thread{};
        expect(pthread_create(&thread, nullptr, call_for_ever, &work) == 0, "a thread");
        expect(eventually([&] { return work.started.load(); }), "it to start");
        end(thread);
        pthread_join(thread, nullptr);
        put(remote.fd, "x");
    }
    shutdown(remote.fd, SHUT_WR);
    return take_to_end(remote.fd) == "all" && remote.child.wait() == 0;
}

struct LastThread {
    const Listener& listener;
    void (*end)();
    pid_t child;
};

void* fork_and_end(void* argument) {
    LastThread& last = *static_cast<LastThread*>(argument);
    if ((last.child = fork()) != 0) return nullptr;
    const int fd = dial(last.listener.address).release();
    follow_promotion(fd);
    put(fd, "last");
    last.end();
    return nullptr;
}

// Returns `argument` if all went well.
[[gnu::noinline]] void* echo_by_every_call(void* argument) {
    static epoll_event event{EPOLLIN, {}};
    static fd_set readable;
    const auto [fd, file] = *static_cast<std::pair<int, int>*>(argument);
    const int set = epoll_create1(0);
    epoll_ctl(set, EPOLL_CTL_ADD, fd, &event);
    pollfd entry{fd, POLLIN, 0};
    char byte = 0;
    for (int i = 0; byte != '.'; ++i) {
        FD_SET(fd, &readable);
        if (i % 4 == 0) poll(&entry, 1, -1);
        if (i % 4 == 1) select(fd + 1, &readable, nullptr, nullptr, nullptr);
        if (i % 4 == 2) epoll_wait(set, &event, 1, -1);
        if (recv(fd, &byte, 1, 0) != 1) break;
        off_t offset = 0;
        if ((i % 3 == 0 ? sendfile(fd, file, &offset, 1) : send(fd, "x", 1, 0)) != 1) break;
    }
    close(set);
    close(fd);
    return byte == '.' ? argument : nullptr;
}

}  // namespace

TEST_CASE("a handler may end its thread in any call", "[threads][one-host]") {
    set_handler(SIGUSR1, [](int) { pthread_exit(nullptr); });
    REQUIRE(survives_endings(false, [](pthread_t thread) { pthread_kill(thread, SIGUSR1); }));
}

TEST_CASE("a thread may be cancelled asynchronously in any call", "[threads][one-host]") {
    REQUIRE(survives_endings(true, pthread_cancel));
}

TEST_CASE("a process ends with its last thread, however that ends", "[threads]") {
    void (*const ends[])() = {
        [] {},
        [] { pthread_exit(nullptr); },
        [] { thrd_exit(0); },
        [] {
            pthread_cancel(pthread_self());
            pthread_testcancel();
        },
        [] { syscall(SYS_exit, 0); },
    };
    const Listener listener;
    for (const auto end : ends) {
        LastThread last{listener, end, 0};
        pthread_t thread{};
        REQUIRE(pthread_create(&thread, nullptr, fork_and_end, &last) == 0);
        pthread_join(thread, nullptr);
        Child child(last.child);
        const Fd fd = listener.accept();
        lead_promotion(fd);
        REQUIRE(take_to_end(fd) == "last");
        REQUIRE(child.wait() == 0);
    }
}

TEST_CASE("a page of stack is enough to reach a lane, use it and log", "[threads][one-host]") {
    // The loader's own lazy binding takes more than that.
    restart_with({"RS_LOG=debug", "RS_LOG_FILE=/dev/null", "LD_BIND_NOW=1"});
    const Listener listener;
    Child child([&] {
        const Fd file = file_with("x");
        static std::pair<int, int> descriptors;
        static void* outcome;
        descriptors = {dial(listener.address).release(), file};
        std::string stack(64 << 10, 'Z');
        ucontext_t home{};
        ucontext_t away{};
        getcontext(&away);
        away.uc_stack = {stack.data(), 0, stack.size()};
        away.uc_link = &home;
        makecontext(
            &away, [] { outcome = echo_by_every_call(&descriptors); }, 0);
        swapcontext(&home, &away);
        REQUIRE(outcome != nullptr);
        REQUIRE(stack.size() - stack.find_first_not_of('Z') <= 4096);
    });
    const Fd fd = listener.accept();
    int exchanges_on_path = 0;
    REQUIRE(eventually([&] {
        put(fd, "x");
        return take(fd, 1) == "x" && on_path(fd) && ++exchanges_on_path == 24;
    }));
    put(fd, ".");
    REQUIRE(take_to_end(fd) == "x");
    REQUIRE(child.wait() == 0);
}

}  // namespace rs::test
