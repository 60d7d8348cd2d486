// Seccomp filters that a program inherits or installs.
#include <linux/seccomp.h>
#include <sys/sendfile.h>
#include <sys/time.h>
#include <sys/wait.h>

#include <thread>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// 0 if busy-program's bytes stayed on TCP, and 1 if they took a lane.
int busy_program_under(const std::function<void()>& install) {
    return Child([&] {
               const std::string path = helper("busy-program");
               install();
               execl(path.c_str(), path.c_str(), nullptr);
           })
        .wait();
}

}  // namespace

TEST_CASE("a program outlives its starter's filter that forbids children", "[filters][one-host]") {
    for (const unsigned action : {SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP}) {
        const auto install = [=] { install_filter({SYS_clone}, action, SECCOMP_RET_ALLOW); };
        REQUIRE(busy_program_under(install) == 0);
    }
}

TEST_CASE("a program outlives its starter's filter that allows only the program's own calls",
          "[filters][one-host]") {
    // clang-format off
    const std::vector<long> calls{
#ifdef __x86_64__
        SYS_access, SYS_arch_prctl,
#else
        SYS_faccessat,
#endif
        SYS_execve, SYS_brk, SYS_mmap, SYS_mprotect, SYS_munmap, SYS_openat, SYS_newfstatat,
        SYS_pread64, SYS_close, SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_prlimit64,
        SYS_getrandom, SYS_futex, SYS_exit_group,
        SYS_socket, SYS_bind, SYS_listen, SYS_getsockname, SYS_connect, SYS_accept, SYS_read,
        SYS_write, SYS_getsockopt};
    // clang-format on
    REQUIRE(busy_program_under(
                [&] { install_filter(calls, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS); }) == 0);
}

TEST_CASE("a starter's filter that spares a lane's calls leaves a program its lanes",
          "[filters][one-host]") {
    REQUIRE(busy_program_under([] {
                install_filter({SYS_clone3}, SECCOMP_RET_ERRNO | ENOSYS, SECCOMP_RET_ALLOW);
                install_filter({SYS_mount}, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
            }) == (lane_expected() ? 1 : 0));
}

TEST_CASE("an inherited filter that kills on a lane's calls keeps the program on TCP",
          "[filters][one-host]") {
    for (const unsigned action :
         {SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_KILL_THREAD, SECCOMP_RET_TRAP}) {
        for (const long call :
             {SYS_memfd_create, SYS_clone3, SYS_socket, SYS_eventfd2, SYS_prctl, SYS_wait4}) {
            INFO("system call " << call << ", action " << action);
            Child child([&] {
                catch_signal(SIGCHLD);
                const Pair p(Start::unpromoted);
                install_unseen_filter({call}, action, SECCOMP_RET_ALLOW);
                for (int i = 0; i < 10; ++i) {
                    REQUIRE(talks(p.a, p.b));
                    sleep_ms(1);
                }
                if (lane_expected()) REQUIRE(info(p.a).reason == "seccomp");
                REQUIRE(signals_caught() == 0);
                // A child that dies before it has tried wait4 cannot safely be reaped.
                siginfo_t ended{};
                const int kinds = call == SYS_wait4 || call == SYS_prctl ? 0 : __WALL;
                REQUIRE(result(waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | kinds)) == -ECHILD);
            });
            REQUIRE(child.wait() == 0);
        }
    }
}

TEST_CASE("a half-closed connection that gets busy under a filter makes no other call",
          "[filters][one-host]") {
    Child child([] {
        const Pair p(Start::unpromoted);
        must(shutdown(p.b, SHUT_WR), "shutdown");
        install_filter({SYS_read, SYS_write, SYS_exit_group}, SECCOMP_RET_ALLOW,
                       SECCOMP_RET_KILL_PROCESS);
        for (int i = 0; i < 300; ++i) {
            char byte = 0;
            if (write(p.a, &byte, 1) != 1 || read(p.b, &byte, 1) != 1) _exit(1);
        }
        _exit(0);
    });
    REQUIRE(child.wait() == 0);
}

TEST_CASE("filters such as Docker's and systemd's leave a program its lanes",
          "[filters][one-host]") {
    install_unseen_filter({SYS_clone3}, SECCOMP_RET_ERRNO | ENOSYS, SECCOMP_RET_ALLOW);
    install_unseen_filter({SYS_mount, SYS_ptrace, SYS_bpf, SYS_setrlimit, SYS_mlock, SYS_munlock},
                          SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
    const Pair p;
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("pairs that crowd the CPUs outlive a filter that guards their affinity",
          "[filters][one-host]") {
    install_unseen_filter({SYS_sched_setaffinity}, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
    constexpr int requests = 20'000;
    const Pair pairs[4];
    std::atomic<int> echoes = 0;
    std::vector<std::thread> threads;
    for (const Pair& p : pairs) {
        threads.emplace_back([&p] {
            for (int i = 0; i < requests; ++i) put(p.b, take(p.b, 1));
        });
        threads.emplace_back([&p, &echoes] {
            for (int i = 0; i < requests; ++i) {
                put(p.a, "x");
                echoes += take(p.a, 1) == "x" ? 1 : 0;
            }
        });
    }
    for (std::thread& thread : threads) thread.join();
    REQUIRE(echoes == 4 * requests);
    for (const Pair& p : pairs) promote(p.a, p.b);
}

TEST_CASE("a program's own filter is not tripped by its fork or exec", "[filters][one-host]") {
    Child child([] {
        const Listener listener(host4(), SOCK_CLOEXEC);
        install_filter({SYS_fcntl, SYS_madvise}, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
        REQUIRE(Child([] { _exit(0); }).wait() == 0);
        execl("/bin/true", "true", nullptr);
        _exit(1);
    });
    REQUIRE(child.wait() == 0);
}

TEST_CASE("an inherited filter that refuses a call of a lane's waits keeps the program on TCP",
          "[filters][one-host]") {
    const long call = GENERATE(SYS_shutdown, SYS_ppoll, SYS_gettid, SYS_rt_tgsigqueueinfo);
    CAPTURE(call);
    REQUIRE(busy_program_under([=] {
                install_filter({call}, SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW);
            }) == 0);
}

TEST_CASE("under its own filter, a program makes only its own calls", "[filters][one-host]") {
    Child child([] {
        const Pair p(Start::leaves_lane);
        const Fd file = file_with(std::string(65000, 'f'));
        const Fd listener = tcp_socket();
        const Epoll set;
        set.add(p.b, EPOLLIN);
        catch_signal(SIGALRM, SA_RESTART);
        catch_signal(SIGVTALRM, SA_RESTART | SA_RESETHAND);
        const itimerval period{{0, 500}, {0, 500}};
        const itimerval once{{}, {0, 5000}};
        must(setitimer(ITIMER_REAL, &period, nullptr), "setitimer");
        must(setitimer(ITIMER_VIRTUAL, &once, nullptr), "setitimer");
        install_filter({SYS_readv, SYS_writev, SYS_epoll_ctl, SYS_sendfile, SYS_listen, SYS_dup3,
                        SYS_rt_sigreturn, SYS_exit_group},
                       SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
        while (signals_caught() < 200) {
            char byte = 0;
            const iovec piece{&byte, 1};
            if (writev(p.a, &piece, 1) != 1 || readv(p.b, &piece, 1) != 1) _exit(1);
            if (set.control(EPOLL_CTL_MOD, p.b, EPOLLIN) != 0) _exit(2);
        }
        if (sendfile(p.a, file, nullptr, 65000) <= 0) _exit(3);
        _exit(listen(listener, 1) == 0 && dup3(file, p.a, 0) == p.a ? 0 : 4);
    });
    REQUIRE(child.wait() == 0);
}

TEST_CASE("under its own filter, a program can come near its limit on descriptors",
          "[filters][one-host]") {
    Child child([] {
        set_limit(RLIMIT_NOFILE, 128);
        const Pair p(Start::leaves_lane);
        install_filter({SYS_dup, SYS_exit_group}, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
        for (int fd = 0; fd < 126;) {
            if (fd = dup(STDERR_FILENO); fd < 0) _exit(1);
        }
        _exit(0);
    });
    REQUIRE(child.wait() == 0);
}

TEST_CASE("a program that has installed a filter reads back its handlers and its sockets' reason",
          "[filters]") {
    const Pair p(Start::leaves_lane);
    void (*const handler)(int) = [](int) {};
    set_handler(SIGUSR1, handler, SA_RESETHAND);
    install_filter({SYS_mount}, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
    struct sigaction action {};
    must(sigaction(SIGUSR1, nullptr, &action), "sigaction");
    REQUIRE(action.sa_handler == handler);
    REQUIRE((action.sa_flags & (SA_RESETHAND | SA_SIGINFO)) == SA_RESETHAND);
    must(sigaction(SIGSEGV, nullptr, &action), "sigaction");
    REQUIRE(action.sa_handler == SIG_DFL);
    REQUIRE(talks(p.a, p.b));
    REQUIRE(info(p.a).reason == (lane_expected() ? "seccomp" : ""));
    REQUIRE((info(p.a).lane_sent != 0) == lane_expected());
}

TEST_CASE("a one-shot that has fired can be armed again under a filter", "[filters]") {
    const Pair p(Start::leaves_lane);
    const Epoll set;
    set.add(p.b, EPOLLIN | EPOLLONESHOT);
    put(p.a, "x");
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    install_filter({SYS_mount}, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
    REQUIRE(set.quiet());
    set.modify(p.b, EPOLLIN | EPOLLONESHOT);
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
}

}  // namespace rs::test
