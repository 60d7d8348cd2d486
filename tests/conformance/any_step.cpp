// A process that is stopped or killed at any system call, of any thread, from its search to its
// close. RSTEST_STRIDE=1 tries every one.
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <span>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// With default settings, the later connections take spare lanes.
constexpr int connections_in_life = 4;
constexpr int least_requests = 200;
constexpr std::size_t large_message = 150'000;
constexpr std::string_view heirs_words = "the heir's last words";

std::size_t size_of_request(int request) {
    return request % 50 == 49 ? large_message : 100;
}
std::size_t size_of_reply(int request) {
    return request % 50 == 24 ? large_message : 10;
}

// What calls have reported.
struct Reported {
    std::atomic<std::uint64_t> sent;
    std::atomic<std::uint64_t> received;
    std::atomic<bool> wants_no_reply;
};

struct Accounts {
    Reported victim[connections_in_life];
    Reported survivor[connections_in_life];
    std::atomic<bool> used_lane;
    std::atomic<bool> has_heir;
    std::atomic<bool> heir_has_written;
    std::atomic<bool> heir_has_ended;
    std::atomic<long> heirs_ending;
    std::atomic<std::size_t> heirs_count;
    char heirs_bytes[4 * large_message];
};

constexpr long any_call = -1;

// After that many entries to this system call, and exits.
struct Step {
    long call;
    std::size_t count;

    bool is_reached_by(pid_t thread) {
        return (call == any_call || read_file("/proc/" + std::to_string(thread) + "/syscall")
                                        .starts_with(std::to_string(call) + " ")) &&
               count-- == 0;
    }
};

// False if the process has ended first.
bool signal_at_step(pid_t pid, const Gate& start, Step step, int signal) {
    must(ptrace(PTRACE_SEIZE, pid, nullptr, PTRACE_O_TRACECLONE | PTRACE_O_TRACESYSGOOD), "seize");
    must(ptrace(PTRACE_INTERRUPT, pid, nullptr, nullptr), "interrupt");
    start.open();
    for (;;) {
        siginfo_t info{};
        must(waitid(P_ALL, 0, &info, WEXITED | WNOWAIT | __WALL | __WNOTHREAD), "waitid");
        if (info.si_code != CLD_TRAPPED && info.si_pid == pid) return false;
        int status = 0;
        waitpid(info.si_pid, &status, __WALL);
        if (!WIFSTOPPED(status)) continue;
        if (WSTOPSIG(status) == (SIGTRAP | 0x80) && step.is_reached_by(info.si_pid))
            return kill(pid, signal) == 0;
        ptrace(PTRACE_SYSCALL, info.si_pid, nullptr, nullptr);
    }
}

// A forked child that takes the connection over. An elder is forked before it has a lane.
enum class Heir : std::uint8_t { none, elder, younger };

struct Life {
    int signal;
    bool victim_dials;
    bool by_epoll;
    Heir heir;
    Listener listener{};
    Shared<Accounts> accounts{};
    Gate heir_starts{};

    [[nodiscard]] int connection_count() const {
        return heir == Heir::none ? connections_in_life : 1;
    }
    [[nodiscard]] Fd connect(bool dials) const {
        return dials ? dial(listener.address) : listener.accept();
    }

    void be_victim() const {
        for (Reported& own : std::span(accounts->victim, connection_count())) {
            const Fd fd = connect(victim_dials);
            for (int request = 0;; ++request) {
                if (!accounts->has_heir &&
                    (heir == Heir::elder || (heir == Heir::younger && on_path(fd)))) {
                    if (fork() == 0) be_heir(fd);
                    accounts->has_heir = true;
                }
                if (info(fd).lane_sent != 0) accounts->used_lane = true;
                own.wants_no_reply =
                    request >= least_requests && accounts->used_lane == lane_expected();
                put_pattern(fd, size_of_request(request), own.sent);
                own.sent += size_of_request(request);
                if (own.wants_no_reply) break;
                take_pattern(fd, size_of_reply(request), own.received);
                own.received += size_of_reply(request);
            }
        }
    }

    [[noreturn]] void be_heir(int fd) const {
        heir_starts.wait();
        long count = result(send(fd, heirs_words.data(), heirs_words.size(), MSG_NOSIGNAL));
        accounts->heir_has_written = count > 0;
        shutdown(fd, SHUT_WR);
        while (count > 0) {
            count =
                result(recv(fd, accounts->heirs_bytes + accounts->heirs_count, large_message, 0));
            accounts->heirs_count += std::max(count, 0L);
        }
        accounts->heirs_ending = count;
        accounts->heir_has_ended = true;
        _exit(0);
    }

    // Returns 0 or -errno.
    long serve(int fd, Reported& own, const Reported& theirs, std::string& stream) const {
        const Epoll set;
        if (by_epoll) set.add(fd, EPOLLIN | EPOLLET);
        std::string buffer(65536, '\0');
        std::uint64_t due = size_of_request(0);
        for (int request = 0;;) {
            const long count =
                result(recv(fd, buffer.data(), buffer.size(), by_epoll ? MSG_DONTWAIT : 0));
            epoll_event event{};
            if (count == -EAGAIN) epoll_wait(set.fd, &event, 1, -1);
            if (count == -EAGAIN) continue;
            if (count <= 0) return count;
            own.received = stream.append(buffer, 0, count).size();
            if (own.received != due || theirs.wants_no_reply) continue;
            const std::string_view reply = pattern(own.sent, size_of_reply(request));
            own.sent += reply.size();
            due += size_of_request(++request);
            if (send(fd, reply.data(), reply.size(), MSG_NOSIGNAL) < 0) return -errno;
        }
    }

    void be_survivor() const {
        for (int i = 0; i < connection_count(); ++i) {
            if (victim_dials && (await(listener.fd, POLLIN) & POLLHUP) != 0) return;
            const Reported& theirs = accounts->victim[i];
            Reported& own = accounts->survivor[i];
            std::string stream;
            const long ending = serve(connect(!victim_dials), own, theirs, stream);
            const bool has_words = stream.ends_with(heirs_words);
            if (has_words) stream.resize(stream.size() - heirs_words.size());
            expect(stream == long_pattern(stream.size()), "the victim's bytes");
            // Linux resets a connection that is closed with bytes unread. An heir that was forked
            // before the lane cannot reach a dead owner's bytes.
            const bool may_reset =
                accounts->has_heir ? heir == Heir::elder : theirs.received < own.sent;
            if (ending != 0 && may_reset) continue;
            expect(ending == 0, "an EOF");
            expect(stream.size() >= theirs.sent, "every byte that was reported sent");
            expect(has_words || !accounts->heir_has_written, "the heir's words");
        }
    }

    void await_heir() const {
        expect(eventually([&] { return accounts->heir_has_ended.load(); }), "the heir's end");
        if (accounts->heirs_ending != 0 && heir == Heir::elder) return;
        expect(accounts->heirs_ending == 0, "the heir's EOF");
        const std::uint64_t start = accounts->survivor->sent - accounts->heirs_count;
        verify(start, {accounts->heirs_bytes, accounts->heirs_count});
        // The victim may have been in the middle of a reply.
        expect(start - accounts->victim->received <= large_message,
               "no gap before the heir's bytes");
    }

    [[nodiscard]] bool survivor_has_all() const {
        return std::ranges::equal(accounts->survivor, accounts->victim, std::greater_equal(),
                                  &Reported::received, &Reported::sent);
    }

    // False if the victim has fewer steps. After a failure, the survivor goes on with `self`.
    [[nodiscard]] bool play(Step step, const std::shared_ptr<const Life>& self) const {
        const Gate start;
        Child victim([&] {
            start.wait();
            be_victim();
        });
        const pid_t pid = victim.pid();
        Background survivor([self] { return self->be_survivor(), 0; });
        const bool signalled =
            Background([&] { return signal_at_step(pid, start, step, signal); }).get() != 0;
        expect(eventually([&] { return is_in_state(pid, 'T') || is_in_state(pid, 'Z'); }),
               "a halt");
        if (signal == SIGSTOP)
            expect(eventually([&] { return survivor_has_all(); }), "the stopped sender's bytes");
        heir_starts.open();
        if (accounts->has_heir) await_heir();
        must(kill(pid, heir == Heir::none ? SIGCONT : SIGKILL), "kill");
        const int status = victim.wait();
        expect(status == 0 || status == -SIGKILL, "the victim's exit");
        if (victim_dials) shutdown(listener.fd, SHUT_RDWR);
        const auto survivor_ends = [&] {
            if (!victim_dials && events_now(listener.fd, POLLIN) != 0) listener.accept().close();
            return survivor.done();
        };
        expect(eventually(survivor_ends), "the survivor's end");
        survivor.get();
        return signalled;
    }
};

void try_steps(int signal, Heir heir, long only = any_call) {
    restart_with({"RS_PROMOTE_AFTER"});
    const bool victim_dials = GENERATE(false, true);
    Random random(first_seed());
    // TCP makes several times as many calls.
    const std::size_t stride =
        only == any_call ? setting("RSTEST_STRIDE", lane_expected() ? 200 : 1000) : 1;
    for (Step step{only, 0};; step.count += 1 + random.below(stride)) {
        const bool by_epoll = random.one_in(2);
        CAPTURE(signal, heir, victim_dials, by_epoll, step.count);
        const std::shared_ptr<const Life> life(new Life{signal, victim_dials, by_epoll, heir});
        if (life->play(step, life)) continue;
        REQUIRE(life->accounts->used_lane == lane_expected());
        break;
    }
}

}  // namespace

TEST_CASE("a peer loses nothing when a process is stopped or killed at any step",
          "[stepped][one-host]") {
    try_steps(GENERATE(SIGSTOP, SIGKILL), Heir::none);
}

TEST_CASE("a process that is killed as it changes an option leaves an EOF", "[stepped][one-host]") {
    try_steps(SIGKILL, Heir::none, SYS_setsockopt);
}

TEST_CASE("an heir goes on when its parent is stopped or killed at any step",
          "[stepped][one-host]") {
    try_steps(GENERATE(SIGSTOP, SIGKILL), Heir::younger);
}

TEST_CASE("an elder heir gets no clean EOF for bytes that a killed parent lost",
          "[stepped][one-host]") {
    try_steps(SIGKILL, Heir::elder);
}

}  // namespace rs::test
