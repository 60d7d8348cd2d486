#include "tests/support/process.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <exception>
#include <list>

namespace rs::test {
namespace {

std::atomic<int> caught{0};

char thread_state(pid_t tid, const std::string& tasks = "/proc/self/task/") {
    try {
        const std::string stat = read_file(tasks + std::to_string(tid) + "/stat");
        return stat.at(stat.rfind(')') + 2);
    } catch (const std::exception&) {
        return 'X';  // it has just ended
    }
}

[[noreturn]] void run_child(const std::function<void()>& body) {
    try {
        body();
        std::exit(0);
    } catch (const std::exception& error) {
        std::printf("in a child process: %s\n", error.what());
    } catch (...) {
        std::printf("(in a child process)\n");  // Catch2 has reported it
    }
    std::fflush(nullptr);
    _exit(1);
}

// The result lasts until the next call: freeing it under the filter could be fatal.
const sock_fprog* filter(const std::vector<long>& numbers, unsigned action, unsigned otherwise) {
    static std::vector<sock_filter> code;
    static sock_fprog program;
    code = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
    for (const long number : numbers) {
        code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<unsigned>(number), 0, 1));
        code.push_back(BPF_STMT(BPF_RET | BPF_K, action));
    }
    code.push_back(BPF_STMT(BPF_RET | BPF_K, otherwise));
    program = {static_cast<unsigned short>(code.size()), code.data()};
    must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "PR_SET_NO_NEW_PRIVS");
    return &program;
}

long memory_figure(const std::string& name) {
    const std::string figures = read_file("/proc/self/smaps_rollup");
    return std::stol(figures.substr(figures.find("\n" + name + ":") + name.size() + 2));
}

}  // namespace

struct Background::State {
    std::function<long()> body;
    std::atomic<pid_t> tid{0};
    std::atomic<bool> done{false};
    long value = 0;
    std::exception_ptr error;
};

Background::Background(std::function<long()> body) : state_(std::make_shared<State>()) {
    state_->body = std::move(body);
    const auto run = [](void* argument) -> void* {
        const std::unique_ptr<std::shared_ptr<State>> owner(
            static_cast<std::shared_ptr<State>*>(argument));
        State& state = **owner;
        state.tid = gettid();
        try {
            state.value = state.body();
        } catch (const std::exception&) {
            state.error = std::current_exception();
        }
        state.done = true;
        return nullptr;
    };
    expect(pthread_create(&thread_, nullptr, run, new std::shared_ptr(state_)) == 0, "a thread");
}

Background::~Background() {
    if (!joined_) pthread_detach(thread_);
}

bool Background::blocked() const {
    int naps = 0;
    const bool settled = eventually([&] {
        naps = state_->tid != 0 && thread_state(state_->tid) == 'S' ? naps + 1 : 0;
        return done() || naps == 6;
    });
    return settled && !done();
}

bool Background::done() const {
    return state_->done;
}

void Background::signal(int number) const {
    pthread_kill(thread_, number);
}

void* Background::join() {
    void* outcome = nullptr;
    pthread_join(thread_, &outcome);
    joined_ = true;
    return outcome;
}

bool Background::cancel() {
    pthread_cancel(thread_);
    return join() == PTHREAD_CANCELED;
}

long Background::get() {
    if (!joined_) join();
    if (state_->error) std::rethrow_exception(state_->error);
    return state_->value;
}

Child::Child(const std::function<void()>& body) {
    std::fflush(nullptr);
    pid_ = must(fork(), "fork");
    if (pid_ == 0) run_child(body);
}

Child& Child::operator=(Child&& other) noexcept {
    std::swap(pid_, other.pid_);
    return *this;
}

Child::~Child() {
    if (pid_ > 0 && ::kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
}

int Child::wait() {
    expect(pid_ > 0, "a child to wait for");
    int status = 0;
    while (waitpid(pid_, &status, 0) < 0) expect(errno == EINTR, "waitpid to succeed");
    pid_ = 0;
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

void Child::kill() {
    expect(pid_ > 0, "a child to kill");
    ::kill(pid_, SIGKILL);
    wait();
}

void Child::stop() const {
    expect(pid_ > 0, "a child to stop");
    ::kill(pid_, SIGSTOP);
    siginfo_t ignored{};
    must(waitid(P_PID, pid_, &ignored, WSTOPPED | WEXITED | WNOWAIT), "waitid");
}

void Child::resume() const {
    expect(pid_ > 0, "a child to resume");
    ::kill(pid_, SIGCONT);
}

void Gate::open() const {
    must(write(pipe_.in, "", 1), "write");
}

void Gate::wait() const {
    char byte = 0;
    while (read(pipe_.out, &byte, 1) != 1) expect(errno == EINTR, "the gate to open");
}

void sleep_forever() {
    for (;;) pause();
}

std::string helper(const std::string& name) {
    return RSTEST_HELPERS "/" + name;
}

void set_handler(int number, void (*handler)(int), int flags) {
    struct sigaction action {};
    action.sa_handler = handler;
    action.sa_flags = flags;
    must(sigaction(number, &action, nullptr), "sigaction");
}

void catch_signal(int number, int flags) {
    const auto count = [](int) { ++caught; };
    set_handler(number, count, flags);
}

int signals_caught() {
    return caught;
}

void become_user(uid_t id) {
    must(setgroups(0, nullptr), "setgroups");
    must(setgid(id), "setgid");
    must(setuid(id), "setuid");
}

void enter_chroot() {
    must(chroot("/proc/self/attr"), "chroot");
}

void set_limit(int resource, rlim_t value) {
    rlimit limit{};
    must(getrlimit(resource, &limit), "getrlimit");
    limit.rlim_cur = value;
    must(setrlimit(resource, &limit), "setrlimit");
}

std::size_t exhaust_descriptors() {
    std::list<Fd> taken;
    while (taken.emplace_back(open("/dev/null", O_RDONLY | O_CLOEXEC)) >= 0) continue;
    return taken.size();
}

void raise_descriptor_limit(rlim_t count) {
    rlimit limit{};
    must(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
    if (limit.rlim_max < count) skip("it needs " + std::to_string(count) + " descriptors");
    set_limit(RLIMIT_NOFILE, std::max(count, limit.rlim_cur));
}

void enter_private_network() {
    if (unshare(CLONE_NEWNET) != 0) skip("it needs the right to make a network namespace");
    const Fd control(must(socket(AF_UNIX, SOCK_DGRAM, 0), "socket"));
    ifreq request{.ifr_ifrn = {"lo"}, .ifr_ifru = {.ifru_flags = IFF_UP}};
    must(ioctl(control, SIOCSIFFLAGS, &request), "SIOCSIFFLAGS");
}

void advance_clock_of_children(int seconds) {
    if (unshare(CLONE_NEWTIME) != 0) skip("it needs the right to make a time namespace");
    const Fd offsets(must(open("/proc/self/timens_offsets", O_WRONLY), "the clocks' offsets"));
    must(dprintf(offsets, "monotonic %d 0\n", seconds), "a new offset");
}

void install_filter(const std::vector<long>& numbers, unsigned action, unsigned otherwise) {
    must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, filter(numbers, action, otherwise)), "prctl");
}

int install_unseen_filter(const std::vector<long>& numbers, unsigned action, unsigned otherwise) {
    const sock_fprog* program = filter(numbers, action, otherwise);
    const long flags = action == SECCOMP_RET_USER_NOTIF ? SECCOMP_FILTER_FLAG_NEW_LISTENER : 0;
    return must(unseen_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, word(program)), "seccomp");
}

std::vector<std::string> list_directory(const std::string& path) {
    const std::unique_ptr<DIR, int (*)(DIR*)> directory(opendir(path.c_str()), closedir);
    if (!directory) fail("cannot list " + path);
    std::vector<std::string> names;
    while (const dirent* entry = readdir(directory.get())) {
        if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
    }
    std::sort(names.begin(), names.end());
    return names;
}

bool is_in_state(pid_t pid, char state) {
    const std::string path = "/proc/" + std::to_string(pid) + "/task/";
    try {
        const std::vector<std::string> threads = list_directory(path);
        return std::ranges::all_of(threads, [&](const std::string& thread) {
            return thread_state(std::stoi(thread), path) == state &&
                   (state != 'Z' || threads.size() == 1);
        });
    } catch (const std::exception&) {
        return false;  // it has just been reaped
    }
}

std::size_t descriptor_count() {
    return list_directory("/proc/self/fd").size() - 1;
}

std::size_t thread_count() {
    return list_directory("/proc/self/task").size();
}

std::size_t mapping_count() {
    const std::string maps = read_file("/proc/self/maps");
    return std::count(maps.begin(), maps.end(), '\n');
}

long anonymous_kib() {
    return memory_figure("Anonymous");
}

long resident_kib() {
    return memory_figure("Rss");
}

long cpu_time_ms() {
    timespec used{};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * 1000 + used.tv_nsec / 1'000'000;
}

}  // namespace rs::test
