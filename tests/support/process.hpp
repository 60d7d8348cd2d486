// Threads, child processes, and what /proc says about them.
#pragma once

#include <pthread.h>
#include <sys/resource.h>
#include <sys/types.h>

#include <csignal>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tests/support/base.hpp"

namespace rs::test {

// A thread. Catch2's macros are not thread-safe: `body` returns a value, or throws.
class Background {
public:
    explicit Background(std::function<long()> body);
    Background(const Background&) = delete;
    Background& operator=(const Background&) = delete;
    // Abandons a thread that is still running, so a failed case can report.
    ~Background();

    // Waits until it sleeps. False if it ended instead.
    [[nodiscard]] bool blocked() const;
    [[nodiscard]] bool done() const;
    void signal(int number) const;
    // Cancels and joins it. False if it returned instead.
    bool cancel();
    // Joins it, and gives its value or throws its exception.
    long get();

private:
    struct State;
    void* join();

    std::shared_ptr<State> state_;
    pthread_t thread_{};
    bool joined_ = false;
};

// A child process. It is killed if nobody waits for it.
class Child {
public:
    Child() = default;
    explicit Child(pid_t pid) : pid_(pid) {}
    // Forks. The child calls exit(0) when `body` returns, and fails if it throws, as REQUIRE does.
    explicit Child(const std::function<void()>& body);
    Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
    Child& operator=(Child&& other) noexcept;
    ~Child();

    [[nodiscard]] pid_t pid() const { return pid_; }
    // Its exit status, or minus the signal that ended it.
    int wait();
    // SIGKILL, and waits.
    void kill();
    // SIGSTOP, and waits until it has stopped.
    void stop() const;
    void resume() const;

private:
    pid_t pid_ = 0;
};

// Lets one process or thread wait for another.
class Gate {
public:
    void open() const;
    void wait() const;

private:
    Pipe pipe_;
};

[[noreturn]] void sleep_forever();
// The path of a program that was built beside the support code.
std::string helper(const std::string& name);

// Counts each delivery of `number` in signals_caught().
void catch_signal(int number, int flags = 0);
int signals_caught();
void set_handler(int number, void (*handler)(int), int flags = 0);

void become_user(uid_t id);
// One with no /proc.
void enter_chroot();
void set_limit(int resource, rlim_t value);
// Opens files until that fails, and closes them again. Returns how many it tried.
std::size_t exhaust_descriptors();
// Skips the case if the hard limit is too low.
void raise_descriptor_limit(rlim_t count);
// Moves to a new network namespace with only loopback, or skips the case.
void enter_private_network();
// Gives them a time namespace whose monotonic clock is ahead, or skips the case.
void advance_clock_of_children(int seconds);
// Installs a filter that gives `action` (a SECCOMP_RET_ value) for the calls in `numbers`, and
// `otherwise` for the rest.
void install_filter(const std::vector<long>& numbers, unsigned action, unsigned otherwise);
// The same, without the library's knowledge. Returns the descriptor for SECCOMP_RET_USER_NOTIF.
int install_unseen_filter(const std::vector<long>& numbers, unsigned action, unsigned otherwise);

std::vector<std::string> list_directory(const std::string& path);
// Whether all of a process is stopped ('T') or dead ('Z').
bool is_in_state(pid_t pid, char state);
std::size_t descriptor_count();
std::size_t thread_count();
std::size_t mapping_count();
long anonymous_kib();
long resident_kib();
long cpu_time_ms();

}  // namespace rs::test
