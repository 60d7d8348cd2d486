// A registration lasts through a hand-over that the socket's stopped or dead peer cannot help with.
#include "tests/support/test.hpp"

namespace rs::test {
namespace {

struct Case {
    bool is_killed = GENERATE(false, true);
    std::string unread = GENERATE("", "unread");
    std::uint32_t trigger = GENERATE(0U, +EPOLLET, +EPOLLONESHOT);
};

// Its connection is in `set`, which has had a wait. It writes once more when it continues.
Remote registered_peer(const Case& c, const Epoll& set) {
    Remote remote([&](int fd) {
        put(fd, "." + c.unread);
        raise(SIGSTOP);
        put(fd, "more");
        sleep_forever();
    });
    take(remote.fd, 1);
    expect(eventually([&] { return is_in_state(remote.child.pid(), 'T'); }), "a stop");
    set.add(remote.fd, EPOLLIN | c.trigger);
    expect((set.wait_for(remote.fd, 0) == 0) == c.unread.empty(), "what is unread");
    set.modify(remote.fd, EPOLLIN | c.trigger);
    return remote;
}

void become_waiter(int set, int fd) {
    must(fcntl(set, F_SETFD, 0), "F_SETFD");
    must(fcntl(fd, F_SETFD, 0), "F_SETFD");
    execl(helper("waiting-program").c_str(), "waiting-program", std::to_string(set).c_str(),
          std::to_string(fd).c_str(), nullptr);
    fail("exec");
}

}  // namespace

TEST_CASE("a child's wait reports a silent peer's socket", "[epoll][stopped][one-host]") {
    const Case c;
    const bool execs = GENERATE(false, true);
    const bool forks_first = GENERATE(false, true);
    CAPTURE(c.is_killed, c.unread, c.trigger, execs, forks_first);
    if (!c.is_killed && !forks_first) return;
    const Epoll set;
    Remote remote = registered_peer(c, set);
    if (!forks_first) remote.child.kill(), await(remote.fd, POLLRDHUP);
    const Gate gate;
    Child child([&] {
        gate.wait();
        if (execs) become_waiter(set.fd, remote.fd);
        REQUIRE((set.wait_for(remote.fd) & EPOLLIN) != 0);
        REQUIRE(take(remote.fd, c.unread.size()) == c.unread);
    });
    if (c.is_killed && forks_first) remote.child.kill(), await(remote.fd, POLLRDHUP);
    gate.open();
    if (!c.is_killed) sleep_ms(300), remote.child.resume();
    REQUIRE(child.wait() == 0);
}

TEST_CASE("the next program's wait reports a silent peer's socket", "[epoll][stopped][one-host]") {
    const Case c;
    CAPTURE(c.is_killed, c.unread, c.trigger);
    const Shared<std::atomic<pid_t>> peer;
    Child process([&] {
        const Epoll set;
        Remote remote = registered_peer(c, set);
        *peer = remote.child.pid();
        if (c.is_killed) remote.child.kill(), await(remote.fd, POLLRDHUP);
        become_waiter(set.fd, remote.fd);
    });
    if (!c.is_killed) {
        const std::string name = "/proc/" + std::to_string(process.pid()) + "/comm";
        REQUIRE(eventually([&] { return read_file(name) == "waiting-program\n"; }));
        kill(*peer, SIGCONT);
    }
    const int status = process.wait();
    if (!c.is_killed) kill(*peer, SIGKILL);
    REQUIRE(status == 0);
}

TEST_CASE("a child's wait reports a peer that is killed after its parent has ended",
          "[epoll][stopped][one-host]") {
    const Case c;
    CAPTURE(c.is_killed, c.unread, c.trigger);
    const Shared<std::atomic<bool>> has_heard;
    const Gate gate;
    Child parent([&] {
        const Epoll set;
        const Remote remote = registered_peer(c, set);
        if (must(fork(), "fork") != 0) _exit(0);
        gate.wait();
        kill(remote.child.pid(), c.is_killed ? SIGKILL : SIGCONT);
        *has_heard = (set.wait_for(remote.fd) & EPOLLIN) != 0;
        kill(remote.child.pid(), SIGKILL);
        _exit(0);
    });
    REQUIRE(parent.wait() == 0);
    gate.open();
    REQUIRE(eventually([&] { return has_heard->load(); }));
}

TEST_CASE("a registration outlasts its number, with a silent peer", "[epoll][stopped][one-host]") {
    const Case c;
    CAPTURE(c.is_killed, c.unread, c.trigger);
    const Epoll set;
    Remote remote = registered_peer(c, set);
    if (c.is_killed) remote.child.kill(), await(remote.fd, POLLRDHUP);
    const int number = remote.fd;
    const Fd copy(must(dup(number), "dup"));
    remote.fd.close();
    const Pipe takes_number;
    if (!c.is_killed) {
        remote.child.resume();
        await_queued(copy, static_cast<int>(c.unread.size()) + 4);
    }
    REQUIRE((set.wait_for(number) & EPOLLIN) != 0);
    REQUIRE(take(copy, c.unread.size()) == c.unread);
}

TEST_CASE("a dead peer's socket can join a set that was made unseen",
          "[epoll][stopped][one-host]") {
    const std::string unread = GENERATE("", "unread");
    Remote remote = idle_peer(unread);
    remote.child.kill();
    await(remote.fd, POLLRDHUP);
    Epoll set;
    set.fd = Fd(must(unseen_call(SYS_epoll_create1), "epoll_create1"));
    set.add(remote.fd, EPOLLIN);
    REQUIRE((set.wait_for(remote.fd) & EPOLLIN) != 0);
    REQUIRE(take_to_end(remote.fd) == unread);
}

}  // namespace rs::test
