// Promotes many connections between two epoll loops, then measures what they cost: the time to
// promote them, memory and CPU while they are idle, and the rate on ten of them.
//
// usage: scale CONNECTIONS SECONDS SERVER_CPU CLIENT_CPU
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <span>
#include <string>

#include "bench/support.hpp"

using namespace rs::bench;

namespace {

constexpr std::size_t message_size = 64;
constexpr std::size_t active = 10;

class Loop {
public:
    void add(int fd) const {
        epoll_event event{EPOLLIN, {.fd = fd}};
        check(epoll_ctl(epoll_, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
    }
    std::span<epoll_event> wait() {
        const int count = epoll_wait(epoll_, events_, std::size(events_), 100);
        return {events_, static_cast<std::size_t>(check(count, "epoll_wait"))};
    }

private:
    int epoll_ = check(epoll_create1(0), "epoll_create1");
    epoll_event events_[64]{};
};

[[noreturn]] void serve(const Listener& listener) {
    Loop loop;
    loop.add(listener.fd());
    for (char message[message_size];;) {
        for (const epoll_event& event : loop.wait()) {
            if (event.data.fd == listener.fd()) {
                loop.add(listener.answer());
            } else if (read_exactly(event.data.fd, message, message_size)) {
                write_all(event.data.fd, message, message_size);
            } else {
                _exit(0);
            }
        }
    }
}

// One round trip on each connection, all in flight together.
void exchange(Loop& loop, std::span<const int> connections) {
    char message[message_size] = {};
    for (const int fd : connections) write_all(fd, message, message_size);
    for (std::size_t answers = 0; answers < connections.size();) {
        for (const epoll_event& event : loop.wait()) {
            if (!read_exactly(event.data.fd, message, message_size)) die("the server has gone");
            ++answers;
        }
    }
}

// With default settings, so by traffic.
void promote(Loop& loop, std::vector<int> waiting) {
    for (const double deadline = seconds() + 30; !waiting.empty();) {
        if (seconds() > deadline) die("a connection was not promoted in 30 s");
        exchange(loop, waiting);
        std::erase_if(waiting, on_lane);
    }
}

double resident_kib(pid_t pid) {
    std::FILE* status = std::fopen(("/proc/" + std::to_string(pid) + "/status").c_str(), "r");
    double total = 0;
    for (char line[256]; status != nullptr && std::fgets(line, sizeof line, status) != nullptr;) {
        for (const char* field : {"RssAnon:", "RssShmem:", "VmPin:"}) {
            const std::size_t length = std::strlen(field);
            if (std::strncmp(line, field, length) == 0) total += std::atof(line + length);
        }
    }
    if (status != nullptr) std::fclose(status);
    return total;
}

double round_trips_per_second(Loop& loop, std::span<const int> connections, double duration) {
    const double start = seconds();
    double count = 0;
    for (; seconds() < start + duration; count += 100 * connections.size()) {
        for (int i = 0; i < 100; ++i) exchange(loop, connections);
    }
    return count / (seconds() - start);
}

double idle_cpu_percent(pid_t server, double duration) {
    clockid_t clock{};
    clock_getcpuclockid(server, &clock);
    const double before = seconds(clock);
    usleep(static_cast<useconds_t>(duration * 1e6));
    return (seconds(clock) - before) / duration * 100;
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 5) die("usage: scale CONNECTIONS SECONDS SERVER_CPU CLIENT_CPU");
    const std::size_t count = std::max<std::size_t>(std::atol(argv[1]), active);
    const double duration = std::atof(argv[2]);
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    if (files.rlim_max < count + 100) die("the hard limit on open files (ulimit -Hn) is too low");

    Listener listener;
    const pid_t server = fork_peer();
    pin(std::atoi(argv[server == 0 ? 3 : 4]));
    if (server == 0) serve(listener);

    Loop loop;
    std::vector<int> connections;
    const double memory_before[] = {resident_kib(getpid()), resident_kib(server)};
    const double start = seconds();
    while (connections.size() < count) {
        std::vector<int> batch(std::min<std::size_t>(50, count - connections.size()));
        for (int& fd : batch) loop.add(fd = listener.dial());
        promote(loop, batch);
        connections.insert(connections.end(), batch.begin(), batch.end());
    }
    report("setup_s", seconds() - start);

    report("idle_cpu_percent", idle_cpu_percent(server, duration));
    report("memory_kib", std::max(resident_kib(getpid()) - memory_before[0],
                                  resident_kib(server) - memory_before[1]));
    std::vector<int> chosen;
    for (std::size_t i = 0; i < active; ++i) chosen.push_back(connections[i * count / active]);
    report("rate", round_trips_per_second(loop, chosen, duration));
    if (!std::ranges::all_of(connections, on_lane)) die("a connection left its lane");
    kill(server, SIGKILL);
    waitpid(server, nullptr, 0);
}
