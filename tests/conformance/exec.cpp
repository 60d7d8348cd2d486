// exec and spawn in all their forms, and programs that confine themselves.
#include <linux/capability.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <list>
#include <set>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr uid_t nobody = 65534;

// The command line of a program that echoes on `fd`, up to a full stop.
struct EchoCommand {
    explicit EchoCommand(int fd, const char* program = "echo-program")
        : path(helper(program)), number(std::to_string(fd)) {}
    [[nodiscard]] std::string line() const { return "'" + path + "' " + number; }

    std::string path;
    std::string number;
    char* argv[3] = {path.data(), number.data(), nullptr};
};

char* no_environment[] = {nullptr};

// `run` must have echo-program serve `fd`, which has unread bytes in both directions. If it comes
// back, the caller's own reads and writes must follow on exactly.
bool hands_over(const std::function<void(int)>& run, bool comes_back) {
    Remote remote([&](int fd) {
        expect(take(fd, 2) == "ab", "the first bytes");
        put(fd, "<");
        run(fd);
        put(fd, ">" + take(fd, 2));
    });
    put(remote.fd, comes_back ? "abcd.ef" : "abcd.");
    const std::string got = take_to_end(remote.fd);
    if (got != (comes_back ? "<cd.>ef" : "<cd.")) fail("the peer got " + got);
    return remote.child.wait() == 0;
}

bool replaces(const std::function<void(const EchoCommand&)>& exec) {
    return hands_over([&](int fd) { exec(EchoCommand(fd)); }, false);
}

bool starts(const std::function<pid_t(const EchoCommand&)>& start) {
    return hands_over([&](int fd) { expect(Child(start(EchoCommand(fd))).wait() == 0, "success"); },
                      true);
}

pid_t spawn(const EchoCommand& command, const posix_spawn_file_actions_t* actions, char** env) {
    pid_t pid = 0;
    expect(posix_spawn(&pid, command.argv[0], actions, nullptr, command.argv, env) == 0, "a spawn");
    return pid;
}

// `confine` runs in a process whose connection has unread bytes. It must go on working.
bool survives(const std::function<void()>& confine) {
    Remote remote([&](int fd) {
        await_queued(fd, 6);
        confine();
        echo(fd);
        _exit(0);
    });
    put(remote.fd, "unread");
    expect(take(remote.fd, 6) == "unread", "the unread bytes");
    for (int i = 0; i < 20; ++i) {
        expect(echoes(remote.fd), "an echo");
        sleep_ms(2);  // so that it has to sleep, and be woken
    }
    remote.fd.close();
    return remote.child.wait() == 0;
}

}  // namespace

TEST_CASE("execv, execve, execvp and execvpe hand a connection over", "[exec]") {
    REQUIRE(replaces([](auto& c) { execv(c.argv[0], c.argv); }));
    REQUIRE(replaces([](auto& c) { execve(c.argv[0], c.argv, no_environment); }));
    REQUIRE(replaces([](auto& c) { execvp(c.argv[0], c.argv); }));
    REQUIRE(replaces([](auto& c) { execvpe(c.argv[0], c.argv, environ); }));
}

TEST_CASE("execl, execle and execlp hand a connection over", "[exec]") {
    REQUIRE(replaces([](auto& c) { execl(c.argv[0], "echo", c.argv[1], nullptr); }));
    REQUIRE(replaces([](auto& c) { execle(c.argv[0], "echo", c.argv[1], nullptr, environ); }));
    REQUIRE(replaces([](auto& c) { execlp(c.argv[0], "echo", c.argv[1], nullptr); }));
}

TEST_CASE("fexecve, execveat and syscall hand a connection over", "[exec]") {
    REQUIRE(replaces([](auto& c) { fexecve(open(c.argv[0], O_RDONLY), c.argv, environ); }));
    REQUIRE(replaces([](auto& c) { execveat(AT_FDCWD, c.argv[0], c.argv, environ, 0); }));
    REQUIRE(replaces([](auto& c) { syscall(SYS_execve, c.argv[0], c.argv, environ); }));
}

TEST_CASE("a static program takes over on standard input", "[exec][field]") {
    const auto exec = [](int fd) {
        dup2(fd, STDIN_FILENO);
        close_range(3, ~0U, 0);
        const EchoCommand command(STDIN_FILENO, "echo-program-static");
        execve(command.argv[0], command.argv, no_environment);
    };
    REQUIRE(hands_over(exec, false));
}

TEST_CASE("a failed exec loses nothing", "[exec]") {
    const Pair p(Start::leaves_lane);
    REQUIRE(fcntl(p.a, F_SETFD, FD_CLOEXEC) == 0);
    put(p.a, "there");
    put(p.b, "back");
    REQUIRE(result(execl("/nonexistent", "none", nullptr)) == -ENOENT);
    REQUIRE(take(p.b, 5) == "there");
    REQUIRE(take(p.a, 4) == "back");
    REQUIRE(talks(p.a, p.b));
    promote(p.a, p.b);
}

TEST_CASE("exec closes a close-on-exec connection after its last bytes", "[exec]") {
    Remote remote([](int fd) {
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        put_pattern(fd, 300'000);
        execl("/bin/sleep", "sleep", "1000", nullptr);
    });
    const Ending end = take_pattern_to_end(remote.fd);
    REQUIRE(end.offset == 300'000);
    REQUIRE(end.result == 0);
}

TEST_CASE("fork or vfork, then exec, lends a connection", "[exec]") {
    REQUIRE(starts([](auto& c) {
        const pid_t pid = fork();
        if (pid == 0) _exit(execve(c.argv[0], c.argv, no_environment));
        return pid;
    }));
    REQUIRE(starts([](auto& c) {
        const pid_t pid = vfork();
        if (pid == 0) _exit(execve(c.argv[0], c.argv, environ));
        return pid;
    }));
}

TEST_CASE("a vfork child that rearranges descriptors leaves its parent's alone", "[exec]") {
    const auto run = [](int fd) {
        const Pair other;
        const EchoCommand command(STDIN_FILENO);
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        const pid_t pid = vfork();
        if (pid == 0) {
            dup2(fd, STDIN_FILENO);
            close(other.a);
            close_range(3, ~0U, 0);
            _exit(execve(command.argv[0], command.argv, environ));
        }
        expect(Child(pid).wait() == 0 && talks(other.a, other.b), "success");
    };
    REQUIRE(hands_over(run, true));
}

TEST_CASE("posix_spawn lends a connection, also through a file action", "[exec]") {
    REQUIRE(starts([](auto& c) { return spawn(c, nullptr, environ); }));
    REQUIRE(starts([](auto& c) {
        pid_t pid = 0;
        posix_spawnp(&pid, c.argv[0], nullptr, nullptr, c.argv, no_environment);
        return pid;
    }));
    REQUIRE(starts([](auto& c) {
        const int fd = std::stoi(c.number);
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, fd, STDIN_FILENO);
        return spawn(EchoCommand(STDIN_FILENO), &actions, environ);
    }));
}

TEST_CASE("a spawn's actions may be older than the connection that they copy", "[exec]") {
    constexpr int number = 200;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addclose(&actions, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, number, STDIN_FILENO);
    REQUIRE(starts([&](const EchoCommand& command) {
        const int fd = std::stoi(command.number);
        must(fcntl(fd, F_SETFD, FD_CLOEXEC), "F_SETFD");
        must(dup3(fd, number, O_CLOEXEC), "dup3");
        return spawn(EchoCommand(STDIN_FILENO), &actions, environ);
    }));
    posix_spawn_file_actions_destroy(&actions);
}

TEST_CASE("system and popen lend a connection", "[exec]") {
    // The shell's redirections take one digit.
    const auto command = [](int fd) { return EchoCommand(dup2(fd, 9)).line(); };
    REQUIRE(hands_over([&](int fd) { must(-system(command(fd).c_str()), "system"); }, true));
    REQUIRE(hands_over([&](int fd) { pclose(popen(command(fd).c_str(), "r")); }, true));
}

TEST_CASE("running a command leaves close-on-exec connections on their lane", "[exec]") {
    const Pair p;
    fcntl(p.a, F_SETFD, FD_CLOEXEC);
    ioctl(p.b, FIOCLEX);
    put(p.a, "unread");
    REQUIRE(system("true") == 0);
    REQUIRE(Child([] { execl("/bin/true", "true", nullptr); }).wait() == 0);
    REQUIRE(take(p.b, 6) == "unread");
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("a new program inherits no descriptor of the library's", "[exec]") {
    const auto inherited = [] {
        FILE* listing = popen("LD_PRELOAD= exec ls /proc/self/fd", "r");
        std::string names(4096, '\0');
        names.resize(std::fread(names.data(), 1, names.size(), listing));
        pclose(listing);
        return names;
    };
    const std::string before = inherited();
    const Pair p;
    fcntl(p.a, F_SETFD, FD_CLOEXEC);
    fcntl(p.b, F_SETFD, FD_CLOEXEC);
    REQUIRE(inherited() == before);
}

TEST_CASE("a connection outlives setuid and chroot", "[confined]") {
    skip_unless_root();
    REQUIRE(survives([] { become_user(nobody); }));
    REQUIRE(survives(enter_chroot));
}

TEST_CASE("two processes that have entered a chroot promote new connections",
          "[confined][one-host]") {
    skip_unless_root();
    const Listener listener;
    const auto confine = [](uid_t user) {
        enter_chroot();
        become_user(user);
    };
    Child client([&] {
        confine(nobody);
        for (int i = 0; i < 3; ++i) follow_promotion(dial(listener.address));
    });
    Child server([&] {
        set_limit(RLIMIT_NOFILE, 128);
        confine(nobody - 1);
        // It has once been near its limit.
        for (std::list<Fd> taken; taken.emplace_back(must(dup(STDERR_FILENO), "dup")) < 122;) {
        }
        for (int i = 0; i < 3; ++i) lead_promotion(listener.accept());
    });
    REQUIRE(server.wait() == 0);
    REQUIRE(client.wait() == 0);
}

TEST_CASE("a process in a chroot can have every descriptor", "[confined]") {
    skip_unless_root();
    set_limit(RLIMIT_NOFILE, 64);
    enter_chroot();
    std::set<int> made;
    for (int fd = 0; (fd = dup(STDERR_FILENO)) >= 0;) made.insert(fd);
    for (const int fd : made) close(fd);
    for (int fd = 32; fd < 64; ++fd) REQUIRE(made.contains(fd));
}

TEST_CASE("a process keeps capabilities across setuid, then changes group", "[confined]") {
    skip_unless_root();
    REQUIRE(survives([] {
        must(prctl(PR_SET_KEEPCAPS, 1), "PR_SET_KEEPCAPS");
        must(setuid(nobody), "setuid");
        __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
        __user_cap_data_struct sets[2] = {{1U << CAP_SETGID, 1U << CAP_SETGID, 0}, {}};
        must(syscall(SYS_capset, &header, sets), "capset");
        must(setgid(nobody), "setgid");
    }));
}

TEST_CASE("a connection outlives limits of zero", "[confined]") {
    REQUIRE(survives([] {
        const rlimit none{0, 0};
        for (const auto resource : {RLIMIT_NPROC, RLIMIT_FSIZE, RLIMIT_MEMLOCK}) {
            setrlimit(resource, &none);
        }
        // With no descriptors at all, poll itself gives EINVAL.
        const rlimit one{1, 1};
        setrlimit(RLIMIT_NOFILE, &one);
    }));
    REQUIRE(survives([] { set_limit(RLIMIT_NOFILE, 0); }));
}

TEST_CASE("a server that forbids itself threads has lanes, also on a listener passed to it",
          "[confined][one-host]") {
    skip_unless_root();
    const UnixPair channel;
    Child server([&] {
        const Fd passed = receive_descriptor(channel.b);
        become_user(nobody);
        set_limit(RLIMIT_NPROC, 0);
        const Fd fd(must(accept(passed, nullptr, nullptr), "accept"));
        follow_promotion(fd);
        echo(fd);
    });
    const Listener listener;
    send_descriptor(channel.a, listener.fd);
    Fd fd = dial(listener.address);
    lead_promotion(fd);
    REQUIRE(echoes(fd));
    fd.close();
    REQUIRE(server.wait() == 0);
}

TEST_CASE("a connection outlives a seccomp filter that allows little else", "[confined][field]") {
    REQUIRE(survives([] {
        install_filter({SYS_recvfrom, SYS_sendto, SYS_exit_group}, SECCOMP_RET_ALLOW,
                       SECCOMP_RET_KILL_PROCESS);
    }));
}

TEST_CASE("a sandboxed child borrows a connection, as sshd's does", "[confined][field]") {
    const auto run = [](int fd) {
        Child sandbox([fd] {
            const rlimit none{0, 0};
            setrlimit(RLIMIT_NOFILE, &none);
            setrlimit(RLIMIT_NPROC, &none);
            install_filter({SYS_read, SYS_write, SYS_exit_group}, SECCOMP_RET_ALLOW,
                           SECCOMP_RET_KILL_PROCESS);
            char byte = 0;
            while (byte != '.' && read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1) continue;
            _exit(0);
        });
        expect(sandbox.wait() == 0, "the sandbox to live");
    };
    REQUIRE(hands_over(run, true));
}

TEST_CASE("a process with connections can enter new namespaces", "[confined]") {
    if (Child([] { _exit(unshare(CLONE_NEWUSER)); }).wait() != 0) {
        skip("user namespaces are switched off on this host");
    }
    REQUIRE(survives([] { must(unshare(CLONE_NEWUSER | CLONE_NEWNET), "unshare"); }));
    REQUIRE(survives([] { must(syscall(SYS_unshare, CLONE_NEWUSER), "unshare"); }));
    REQUIRE(survives([] { must(unshare(CLONE_FILES), "unshare"); }));
}

}  // namespace rs::test
