// A process that a debugger stops at each step of a hand-over, while the others go on.
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <thread>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// The child's main thread, from its first SIGUSR1 to its second.
class Stepper {
public:
    explicit Stepper(pid_t pid) : pid_(pid) { await_stop(); }

    static void begin() {
        set_handler(SIGUSR1, SIG_IGN);
        must(ptrace(PTRACE_TRACEME, 0, nullptr, nullptr), "PTRACE_TRACEME");
        mark();
    }
    static void mark() { must(raise(SIGUSR1), "raise"); }

    // False if it has reached its mark instead.
    bool step(__ptrace_request how, std::size_t count) {
        for (; count != 0 && !at_mark_; --count) {
            must(ptrace(how, pid_, nullptr, nullptr), "a step");
            at_mark_ = await_stop() == SIGUSR1;
        }
        return !at_mark_;
    }
    void let_go() const { must(ptrace(PTRACE_DETACH, pid_, nullptr, nullptr), "PTRACE_DETACH"); }

private:
    int await_stop() const {
        int status = 0;
        expect(waitpid(pid_, &status, 0) == pid_ && WIFSTOPPED(status), "a stop");
        return WSTOPSIG(status);
    }

    pid_t pid_;
    bool at_mark_ = false;
};

enum class Call : std::uint8_t { request, shut_write, close, fdopen };
enum class Fate : std::uint8_t { stays_stopped, continues_at_once, is_killed };
constexpr std::size_t some = 3000;

struct Trial {
    Call call;
    Fate fate;
    bool brim_full;
    Random random{first_seed()};
    std::size_t steps = 0;  // entries to system calls, and exits

    // In the owner.
    void write_backlog(int fd, std::atomic<std::size_t>& backlog) const {
        if (brim_full) set_option(fd, SOL_SOCKET, SO_SNDBUF, 4096);
        do {
            const long count = send(fd, pattern(backlog, some).data(), some, MSG_DONTWAIT);
            if (count < 0) break;
            backlog += count;
        } while (brim_full);
    }
    void make_call(int fd) const {
        Stepper::begin();
        if (call == Call::request) request_return(fd);
        if (call == Call::shut_write) must(shutdown(fd, SHUT_WR), "shutdown");
        if (call == Call::close) must(close(fd), "close");
        if (call == Call::fdopen) expect(fdopen(fd, "r+") != nullptr, "fdopen");
        Stepper::mark();
    }

    // In its parent.
    void meet_fate(const Stepper& stepper, Child& owner) {
        std::this_thread::sleep_for(std::chrono::microseconds(random.size(9)));
        if (fate == Fate::continues_at_once) stepper.let_go();
        if (fate == Fate::is_killed) owner.kill();
    }
    // `play` returns whether the call has more steps.
    void repeat(bool (*play)(Trial&), std::size_t stride) {
        for (std::size_t rounds = setting("RSTEST_ROUNDS", 1); rounds != 0; --rounds) {
            for (steps = 0;; steps += stride) {
                CAPTURE(call, fate, brim_full, steps);
                if (!play(*this)) break;
            }
        }
    }
};

void require_end(int fd, std::size_t offset, std::size_t more) {
    const Ending ending = take_pattern_to_end(fd, offset);
    REQUIRE(ending.result == 0);
    REQUIRE(ending.offset == offset + more);
}

bool child_writes(Trial& trial) {
    const Shared<std::atomic<std::size_t>> backlog;
    const Gate child_starts;
    const Gate child_has_written;
    const bool writes_again = trial.call != Call::close;
    Remote owner([&](int fd) {
        if (fork() == 0) {
            child_starts.wait();
            put_pattern(fd, some, *backlog);
            child_has_written.open();
            _exit(0);
        }
        trial.write_backlog(fd, *backlog);
        trial.make_call(fd);
        child_has_written.wait();
        if (writes_again) put_pattern(fd, some, *backlog + some);
    });
    Stepper stepper(owner.child.pid());
    const bool has_more = stepper.step(PTRACE_SYSCALL, trial.steps);
    if (trial.random.one_in(2)) stepper.step(PTRACE_SINGLESTEP, trial.random.size(9));
    child_starts.open();
    trial.meet_fate(stepper, owner.child);
    take_pattern(owner.fd, *backlog + some);
    if (trial.fate == Fate::stays_stopped) stepper.let_go();
    require_end(owner.fd, *backlog + some,
                writes_again && trial.fate != Fate::is_killed ? some : 0);
    return has_more;
}

bool peer_reads(Trial& trial) {
    const Shared<std::atomic<std::size_t>> backlog;
    Remote owner([&](int fd) {
        trial.write_backlog(fd, *backlog);
        trial.make_call(fd);
    });
    Stepper stepper(owner.child.pid());
    const bool has_more = stepper.step(PTRACE_SYSCALL, trial.steps);
    trial.meet_fate(stepper, owner.child);
    take_pattern(owner.fd, *backlog);
    if (trial.fate == Fate::stays_stopped) stepper.let_go();
    require_end(owner.fd, *backlog, 0);
    return has_more;
}

}  // namespace

TEST_CASE("a child writes behind an owner that is stopped or killed at any step of a hand-over",
          "[stepped][one-host]") {
    Trial trial{GENERATE(Call::request, Call::close),
                GENERATE(Fate::stays_stopped, Fate::continues_at_once, Fate::is_killed),
                GENERATE(false, true)};
    trial.repeat(child_writes, 1);
}

TEST_CASE("a peer reads all from a sender that is stopped or killed after any call of a hand-over",
          "[stepped][one-host]") {
    Trial trial{GENERATE(Call::request, Call::shut_write, Call::close, Call::fdopen),
                GENERATE(Fate::stays_stopped, Fate::is_killed), GENERATE(false, true)};
    trial.repeat(peer_reads, 2);
}

}  // namespace rs::test
