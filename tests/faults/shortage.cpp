// Each system call by which the library gets a descriptor, memory, a thread or a device object is
// made to fail in turn. A seccomp filter, which the library does not see, hands those calls to the
// parent process, which counts them. With RSTEST_STRIDE=n, only every nth is tried.
#include <linux/seccomp.h>
#include <malloc.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include <map>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

const std::map<long, int> error_of_call = {
    {SYS_socket, EMFILE},        {SYS_socketpair, EMFILE},     {SYS_accept4, EMFILE},
    {SYS_openat, EMFILE},        {SYS_memfd_create, EMFILE},   {SYS_eventfd2, EMFILE},
    {SYS_epoll_create1, EMFILE}, {SYS_timerfd_create, EMFILE}, {SYS_pipe2, EMFILE},
    {SYS_fcntl, EMFILE},         {SYS_mmap, ENOMEM},           {SYS_mremap, ENOMEM},
    {SYS_mprotect, ENOMEM},      {SYS_ftruncate, ENOSPC},      {SYS_fallocate, ENOSPC},
    {SYS_epoll_ctl, ENOSPC},     {SYS_bind, ENOMEM},           {SYS_listen, ENOMEM},
    {SYS_connect, ENOMEM},       {SYS_clone, EAGAIN},          {SYS_clone3, EAGAIN},
    {SYS_ioctl, ENOMEM},         {SYS_madvise, EINVAL},
};

bool acquires(const seccomp_data& call) {
    if (call.nr == SYS_fcntl) return call.args[1] == F_DUPFD || call.args[1] == F_DUPFD_CLOEXEC;
    if (call.nr == SYS_epoll_ctl) return call.args[1] == EPOLL_CTL_ADD;
    if (call.nr == SYS_madvise) return call.args[2] == MADV_POPULATE_WRITE;
    return call.nr != SYS_ioctl || call.args[1] == RDMA_VERBS_IOCTL;
}

// Under strict overcommit, nothing more can be committed in the whole machine. A memory file's
// pages are refused only when they are first touched, by SIGBUS.
class CommitLimit {
public:
    void reach() const { write_at_start(kbytes_, "1"); }
    void lift() const { write_at_start(kbytes_, "1000000000"); }

private:
    static void write_at_start(int fd, std::string_view text) {
        must(pwrite(fd, text.data(), text.size(), 0), "a new commit limit");
    }

    Fd kbytes_{must(open("/proc/sys/vm/overcommit_kbytes", O_WRONLY | O_CLOEXEC), "the limit")};
};

struct Trial {
    const CommitLimit* limit = nullptr;  // reached in place of each failure
    std::atomic<int> notifier{-1};       // the child's descriptor for the filter
    std::atomic<bool> recovers{true};
    std::atomic<bool> armed;
    std::atomic<bool> finished;
    std::atomic<long> calls;
    std::atomic<long> failed_call;
    std::atomic<std::size_t> descriptors;
};

// Waits in each of the three ways, and ends with unread bytes, so that a return is tried too.
void work(Pair& p, const Epoll& set) {
    const auto exchange = [&] {
        put(p.a, "a");
        expect(set.wait_for(p.b) == EPOLLIN && take(p.b, 1) == "a", "the byte, by epoll");
        put(p.b, "b");
        expect(await(p.a, POLLIN) == POLLIN && take(p.a, 1) == "b", "the byte, by poll");
    };
    const auto has_settled = [](int fd) {
        const std::string reason = info(fd).reason;
        return reason != "searching" && reason != "switching";
    };
    const std::int64_t deadline = now_ms() + static_cast<long>(setting("RSTEST_SEARCH_MS", 50));
    do {
        exchange();
        sleep_ms(1);
    } while (!(has_settled(p.a) && has_settled(p.b)) && now_ms() < deadline);
    exchange();
    expect(try_recv(p.a) == -EAGAIN, "a time-out");
    pollfd entry{p.a, POLLIN, 0};
    expect(poll(&entry, 1, 1) == 0 && set.wait_for(p.b, 1) == 0, "time-outs");
    put(p.a, pattern(0, 200'000));
    p.a.close();
    static char rest[200'001];
    expect(recv(p.b, rest, sizeof rest, MSG_WAITALL) == 200'000, "the last bytes");
    verify(0, {rest, 200'000});
    if (const long last = try_recv(p.b)) fail("expected EOF, and got " + std::to_string(last));
    p.b.close();
}

void run_child(Trial& trial, std::size_t most_descriptors) {
    std::vector<long> numbers;
    for (const auto& [number, error] : error_of_call) numbers.push_back(number);
    {
        Pair p(Start::unpromoted);
        set_timeout(p.a, SO_RCVTIMEO, 1);
        const Epoll set;
        trial.notifier = install_unseen_filter(numbers, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
        set.add(p.b, EPOLLIN);
        trial.armed = true;
        work(p, set);
        trial.armed = false;
        if (trial.limit != nullptr) trial.limit->lift();
    }
    // Once the shortage is over, lanes work again.
    if (trial.recovers) const Pair later;
    expect(
        eventually([&] { return thread_count() == 1 && descriptor_count() <= most_descriptors; }),
        "no thread or descriptor to be left");
    trial.descriptors = descriptor_count();
    trial.finished = true;
}

// Fails the child's calls number `first` to `last`, counted from 1, until it ends.
void supervise(Trial& trial, pid_t child, long first, long last) {
    const Fd process(must(unseen_call(SYS_pidfd_open, child), "pidfd_open"));
    expect(eventually([&] { return trial.notifier >= 0; }), "the filter");
    const Fd notifier(must(unseen_call(SYS_pidfd_getfd, process, trial.notifier), "pidfd_getfd"));
    pollfd entries[] = {{notifier, POLLIN, 0}, {process, POLLIN, 0}};
    while (poll(entries, 2, 2 * patience_ms) > 0 && entries[1].revents == 0) {
        seccomp_notif request{};
        if ((entries[0].revents & POLLIN) == 0) continue;
        if (ioctl(notifier, SECCOMP_IOCTL_NOTIF_RECV, &request) != 0) continue;
        seccomp_notif_resp answer{request.id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        if (trial.armed && acquires(request.data) && ++trial.calls >= first &&
            trial.calls <= last) {
            if (trial.limit != nullptr) {
                trial.limit->reach();
            } else {
                answer = {request.id, 0, -error_of_call.at(request.data.nr), 0};
            }
            if (trial.calls == first) trial.failed_call = request.data.nr;
        }
        ioctl(notifier, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    if (trial.limit != nullptr) trial.limit->lift();
    if (entries[1].revents == 0) kill(child, SIGKILL);  // it hangs
}

// For the test's own needs.
void keep_spare_heap() {
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
    pattern(0, 0);
    const std::string spare(8 << 20, ' ');
    REQUIRE(spare.back() == ' ');
}

enum class Shortage { passing, lasting, at_first_lane };

void fail_in_turn(Shortage kind, const CommitLimit* limit = nullptr) {
    pattern(0, 0);  // made before the faults begin
    const bool lasting = kind == Shortage::lasting;
    // libibverbs loads its drivers once, and never tries again one that it could not load.
    const bool loads_drivers = kind == Shortage::at_first_lane && expected_path() != "shm";
    if (kind != Shortage::at_first_lane) const Pair first;
    expect(eventually([] { return thread_count() == 1; }), "its lane to end");
    const auto run = [&](Trial& trial, long first, std::size_t most_descriptors) {
        Child child([&] { run_child(trial, most_descriptors); });
        supervise(trial, child.pid(), first, lasting ? LONG_MAX : first);
        return child.wait() == 0 && trial.finished;
    };
    const Shared<Trial> clean;
    REQUIRE(run(*clean, LONG_MAX, SIZE_MAX));
    REQUIRE((clean->calls > 0) == lane_expected());
    const auto stride = static_cast<long>(setting("RSTEST_STRIDE", 1));
    for (long first = 1; first <= clean->calls; first += stride) {
        const Shared<Trial> trial;
        trial->recovers = !loads_drivers;
        trial->limit = limit;
        const bool survived = run(*trial, first, clean->descriptors);
        INFO("call " << first << " failed: system call " << trial->failed_call);
        CHECK(survived);
    }
    std::printf("%ld calls\n", clean->calls.load());
}

}  // namespace

TEST_CASE("each acquisition fails once", "[shortage]") {
    fail_in_turn(Shortage::passing);
}

TEST_CASE("each acquisition fails, and so does every later one", "[shortage]") {
    fail_in_turn(Shortage::lasting);
}

TEST_CASE("each acquisition for a process's first lane fails once", "[shortage]") {
    fail_in_turn(Shortage::at_first_lane);
}

// The lab runs these two, in a guest of their own.
TEST_CASE("the commit limit is reached at each acquisition", "[.own-machine]") {
    const CommitLimit limit;
    keep_spare_heap();
    fail_in_turn(Shortage::passing, &limit);
}

TEST_CASE("a stream goes on when the commit limit is reached", "[.own-machine]") {
    const CommitLimit limit;
    keep_spare_heap();
    // The first page, the main ring, and the spill ring; and both after their pages were freed.
    const std::size_t earlier = GENERATE(0, 100'000, 400'000);
    const int pause_ms = GENERATE(0, 2500);
    const Pair p(Start::leaves_lane);
    put_pattern(p.a, earlier);
    take_pattern(p.b, earlier);
    sleep_ms(pause_ms);
    limit.reach();
    put_pattern(p.a, 1 << 20);
    take_pattern(p.b, 1 << 20);
    limit.lift();
    if (lane_expected()) REQUIRE(info(p.a).reason == "no_memory");
    promote(p.a, p.b);
}

TEST_CASE("a connection that returns when epoll has no room is still reported", "[shortage]") {
    const std::uint32_t mode = GENERATE(0U, EPOLLET);
    const Shared<Trial> trial;
    Child child([&] {
        trial->notifier =
            install_unseen_filter({SYS_epoll_ctl}, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
        const Pair p(Start::leaves_lane);
        const Epoll set;
        set.add(p.b, EPOLLIN | mode);
        put(p.a, "a");
        expect(set.wait_for(p.b) == EPOLLIN && take(p.b, 1) == "a", "a byte by the lane");
        trial->armed = true;
        request_return(p.b);
        expect(eventually([&] { return talks(p.a, p.b) && (trial->calls != 0 || !on_path(p.b)); }),
               "a return");
        for (const bool short_of_room : {true, false}) {
            trial->armed = short_of_room;
            expect(set.wait_for(p.b, 20) == 0, "no event");
            Background writer([&] { return sleep_ms(20), try_send(p.a); });
            expect(set.wait_for(p.b) == EPOLLIN && try_recv(p.b) == writer.get(), "the next byte");
        }
    });
    supervise(*trial, child.pid(), 1, LONG_MAX);
    REQUIRE(child.wait() == 0);
    REQUIRE((trial->calls != 0) == lane_expected());
}

TEST_CASE("a socket takes as much as TCP would when little can be pinned", "[shortage]") {
    pattern(0, 0);
    Child child([] {
        set_limit(RLIMIT_MEMLOCK, 512 << 10);
        if (geteuid() == 0) become_user(65534);
        const Pair p(Start::leaves_lane);
        put_pattern(p.a, 1 << 20, 0);
        take_pattern(p.b, 1 << 20, 0);
    });
    REQUIRE(child.wait() == 0);
}

TEST_CASE("real limits keep a connection on TCP, or let it work", "[shortage]") {
    const auto [resource, limit] = GENERATE(table<int, rlim_t>({{RLIMIT_NOFILE, 8},
                                                                {RLIMIT_NPROC, 0},
                                                                {RLIMIT_FSIZE, 0},
                                                                {RLIMIT_FSIZE, 8192},
                                                                {RLIMIT_MEMLOCK, 0},
                                                                {RLIMIT_MEMLOCK, 65536},
                                                                {RLIMIT_AS, 0},
                                                                {RLIMIT_DATA, 4096}}));
    INFO("limit " << resource << " at " << limit);
    pattern(0, 0);
    Child child([which = resource, value = limit] {
        if (geteuid() == 0) become_user(65534);  // root is excused from some limits
        Pair p(Start::unpromoted);
        set_timeout(p.a, SO_RCVTIMEO, 1);
        const Epoll set;
        const rlimit both{value, value};
        must(setrlimit(which, &both), "setrlimit");
        set.add(p.b, EPOLLIN);
        work(p, set);
        _exit(0);
    });
    REQUIRE(child.wait() == 0);
}

}  // namespace rs::test
