// Children that were forked with a lane, and have not used its socket yet.
#include <sched.h>
#include <sys/mman.h>

#include <list>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// Runs `command` by vfork, after `arrange` in the child.
int run_by_vfork(const std::string& command, const std::function<void()>& arrange) {
    const pid_t pid = vfork();
    if (pid == 0) {
        arrange();
        _exit(execl("/bin/bash", "bash", "-c", command.c_str(), nullptr));
    }
    return Child(pid).wait();
}

}  // namespace

TEST_CASE("a second child follows the lane that the first has made", "[fork][one-host]") {
    const Gate go_on;
    const Gate written;
    const Gate ended;
    const bool writes = GENERATE(false, true);
    Remote remote([&](int fd) {
        follow_promotion(fd);
        ended.wait();
        expect(take_to_end(fd) == (writes ? "first,second" : "first,"), "the whole stream");
    });
    const Child first([&] {
        go_on.wait();
        lead_promotion(remote.fd);
        put(remote.fd, "first,");
        written.open();
        sleep_forever();
    });
    Child second([&] {
        written.wait();
        if (writes) put(remote.fd, "second");
        must(shutdown(remote.fd, SHUT_WR), "shutdown");
        ended.open();
    });
    // So that our own lane has not quite ended as we leave it.
    remote.child.stop();
    remote.fd.close();
    remote.child.resume();
    go_on.open();
    REQUIRE(second.wait() == 0);
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("a worker's vfork child can pass on a copy, and close the original", "[exec][one-host]") {
    Pair p(Start::leaves_lane);
    put(p.a, "head,");
    Child worker([&] {
        const int copy = must(dup(p.a), "dup");
        REQUIRE(run_by_vfork("printf body >&" + std::to_string(copy), [&] { close(p.a); }) == 0);
    });
    REQUIRE(worker.wait() == 0);
    p.a.close();
    REQUIRE(take_to_end(p.b) == "head,body");
}

TEST_CASE("a worker's vfork child can give a socket's number to another", "[exec][one-host]") {
    const Pair p(Start::leaves_lane);
    const Pair other(Start::unpromoted);
    put(p.a, "unread");
    Child worker([&] { REQUIRE(run_by_vfork("true", [&] { dup2(other.a, p.a); }) == 0); });
    REQUIRE(worker.wait() == 0);
    REQUIRE(talks(other.a, other.b));
    REQUIRE(take(p.b, 6) == "unread");
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("a worker that limits or locks its memory is not charged for lanes",
          "[resources][one-host]") {
    const Pair used(Start::leaves_lane);
    const std::list<Pair> unused(20);
    put(used.a, "unread");
    const bool locks = GENERATE(false, true);
    if (locks) skip_unless_root();
    Child worker([&] {
        if (locks) {
            must(mlockall(MCL_CURRENT), "mlockall");
        } else {
            set_limit(RLIMIT_AS, 1UL << 30);
        }
        const long pages = std::stol(read_file("/proc/self/statm"));
        REQUIRE(pages * sysconf(_SC_PAGESIZE) < 200 << 20);
        REQUIRE(take(used.b, 6) == "unread");
    });
    REQUIRE(worker.wait() == 0);
    REQUIRE(talks(used.a, used.b));
}

TEST_CASE("a worker that has locked its memory reads a killed peer's bytes", "[fork][one-host]") {
    skip_unless_root();
    const Gate killed;
    const Gate locked;
    Remote remote = idle_peer("unread");
    Child worker([&] {
        must(mlockall(MCL_CURRENT | MCL_ONFAULT), "mlockall");
        set_limit(RLIMIT_MEMLOCK, 0);
        become_user(65534);
        locked.open();
        killed.wait();
        REQUIRE(take_to_end(remote.fd) == "unread");
    });
    locked.wait();
    remote.child.kill();
    killed.open();
    REQUIRE(worker.wait() == 0);
}

TEST_CASE("a child that is cloned into a new network has the connection", "[fork]") {
    skip_unless_root();
    const Remote remote(echo);
    const long pid = syscall(SYS_clone, SIGCHLD | CLONE_NEWNET, 0, 0, 0, 0);
    if (pid < 0) skip("it needs the right to make a network namespace");
    if (pid == 0) {
        char byte = 0;
        _exit(write(remote.fd, "x", 1) == 1 && read(remote.fd, &byte, 1) == 1 ? 0 : 1);
    }
    REQUIRE(Child(static_cast<pid_t>(pid)).wait() == 0);
    REQUIRE(echoes(remote.fd));
}

}  // namespace rs::test
