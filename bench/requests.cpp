// Blocking requests and replies, with a server thread or process for each connection.
//
// usage: requests [NAME=NUMBER...], with the names in `Work`
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <cmath>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "bench/bare_ring.hpp"
#include "bench/support.hpp"

using namespace rs::bench;

namespace {

constexpr std::size_t request_size = BareRing::message_size;

struct Work {
    long seconds = 2;
    long clients = 1;
    long processes = 0;  // 1: clients and servers are processes, and not threads
    long sessions = 0;   // 1: the server has a session of its own; 2: each of its processes has
    long hogs = 0;       // other processes that only compute
    long work_us = 0;    // the server computes for this long over each request
    long pause_us = 0;   // a client sleeps for this long after each reply
    long requests = 0;   // on each connection; 0 for no limit
    long reply = request_size;
    long ring = 0;         // 1: a bare ring in place of TCP; 2: one that only spins
    long server_cpu = -1;  // by default, nothing is pinned
    long client_cpu = -1;
};

Work parse(int argc, char** argv) {
    Work work;
    const std::map<std::string, long*> fields = {{"seconds", &work.seconds},
                                                 {"clients", &work.clients},
                                                 {"processes", &work.processes},
                                                 {"sessions", &work.sessions},
                                                 {"hogs", &work.hogs},
                                                 {"work_us", &work.work_us},
                                                 {"pause_us", &work.pause_us},
                                                 {"requests", &work.requests},
                                                 {"reply", &work.reply},
                                                 {"ring", &work.ring},
                                                 {"server_cpu", &work.server_cpu},
                                                 {"client_cpu", &work.client_cpu}};
    for (int i = 1; i < argc; ++i) {
        const std::string word = argv[i];
        const std::size_t equals = word.find('=');
        const auto field = fields.find(word.substr(0, equals));
        if (equals == std::string::npos || field == fields.end())
            die("usage: requests [NAME=NUMBER...]");
        *field->second = std::atol(word.c_str() + equals + 1);
    }
    return work;
}

// Times in steps of 2%, from 100 ns up.
struct Histogram {
    static constexpr double least = 1e-7;
    static constexpr double step = 1.02;
    std::uint64_t counts[1024];

    void add(double time) {
        const double index = std::log(std::max(time, least) / least) / std::log(step);
        ++counts[std::min(static_cast<std::size_t>(index), std::size(counts) - 1)];
    }
    [[nodiscard]] double total() const {
        double sum = 0;
        for (const std::uint64_t count : counts) sum += static_cast<double>(count);
        return sum;
    }
    [[nodiscard]] double percentile(double percent) const {
        double left = total() * percent / 100;
        std::size_t index = 0;
        while ((left -= static_cast<double>(counts[index])) > 0) ++index;
        return least * std::pow(step, static_cast<double>(index) + 0.5);
    }
};

// What one client shares with the other processes.
struct Client {
    Histogram times;
    BareRing requests;
    BareRing replies;
};

void compute(long microseconds) {
    if (microseconds == 0) return;
    // By the thread's own clock, so that waiting for a CPU does not count as work.
    const double end = seconds(CLOCK_THREAD_CPUTIME_ID) + static_cast<double>(microseconds) / 1e6;
    while (seconds(CLOCK_THREAD_CPUTIME_ID) < end) {
    }
}

BareRing::Waits waits_of(const Work& work) {
    return work.ring == 2 ? BareRing::Waits::by_spinning : BareRing::Waits::by_futex;
}

// Runs each job in a thread or a process.
class Crew {
public:
    explicit Crew(const Work& work) : processes_(work.processes != 0) {}

    template <typename Job>
    void start(Job job) {
        if (!processes_) {
            ++threads_;
            std::thread([this, job] {
                job();
                --threads_;
            }).detach();
        } else if (fork_peer() == 0) {
            job();
            _exit(0);
        }
        while (processes_ && reap(WNOHANG)) {
        }
    }
    void finish() const {
        while (threads_ != 0) usleep(1000);
        while (reap(0)) {
        }
    }

private:
    static bool reap(int options) {
        int status = 0;
        if (waitpid(-1, &status, options) <= 0) return false;
        if (status != 0) die("a process failed");
        return true;
    }

    bool processes_;
    std::atomic<long> threads_{0};
};

// Stops accepting at the first connection after `over` is set.
void serve_tcp(const Work& work, const Listener& listener, const std::atomic<bool>& over) {
    const std::vector<char> reply(work.reply, 'r');
    Crew crew(work);
    for (int fd = listener.answer(); !over; fd = listener.answer()) {
        crew.start([&, fd] {
            if (work.sessions == 2) setsid();
            for (char request[request_size]; read_exactly(fd, request, sizeof request);) {
                compute(work.work_us);
                write_all(fd, reply.data(), reply.size());
            }
            close(fd);
        });
        if (work.processes != 0) close(fd);
    }
    crew.finish();
}

void serve_rings(const Work& work, Client* clients) {
    Crew crew(work);
    for (Client* client = clients; client != clients + work.clients; ++client) {
        crew.start([&work, client] {
            char message[request_size];
            while (client->requests.take(message, waits_of(work)), message[0] != 0) {
                compute(work.work_us);
                client->replies.put(message);
            }
        });
    }
    crew.finish();
}

// A request's time includes the connect that comes before it.
void drive(const Work& work, Listener& listener, Client& client, double end) {
    char request[request_size] = {1};
    std::vector<char> reply(work.reply);
    int fd = -1;
    long count = 0;
    for (double start = seconds(); start < end;) {
        if (work.ring != 0) {
            client.requests.put(request);
            client.replies.take(reply.data(), waits_of(work));
        } else {
            if (fd < 0) fd = listener.dial();
            write_all(fd, request, sizeof request);
            if (!read_exactly(fd, reply.data(), reply.size())) die("the server has gone");
            if (work.requests != 0 && ++count % work.requests == 0) close(std::exchange(fd, -1));
        }
        const double before = std::exchange(start, seconds());
        client.times.add(start - before);
        if (work.pause_us == 0) continue;
        usleep(work.pause_us);
        start = seconds();
    }
    request[0] = 0;
    if (work.ring != 0) client.requests.put(request);
    if (fd >= 0) close(fd);
}

template <typename T>
T* share(std::size_t count) {
    void* memory =
        mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) die("no memory");
    return static_cast<T*>(memory);
}

template <typename Job>
pid_t run_on(long cpu, Job job) {
    const pid_t pid = fork_peer();
    if (pid != 0) return pid;
    if (cpu >= 0) pin(static_cast<int>(cpu));
    job();
    _exit(0);
}

// Returns the CPU time of the process and of its children.
double await(pid_t pid) {
    int status = 0;
    rusage usage{};
    if (wait4(pid, &status, 0, &usage) != pid || status != 0) die("a process failed");
    return static_cast<double>(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           static_cast<double>(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

}  // namespace

int main(int argc, char** argv) {
    const Work work = parse(argc, argv);
    auto* clients = share<Client>(work.clients);
    auto& over = *share<std::atomic<bool>>(1);
    Listener listener;
    for (long i = 0; i < work.hogs; ++i) run_on(-1, [] { compute(3'600'000'000); });
    const pid_t server = run_on(work.server_cpu, [&] {
        if (work.sessions != 0) setsid();
        work.ring != 0 ? serve_rings(work, clients) : serve_tcp(work, listener, over);
    });

    const double start = seconds();
    double cpu = await(run_on(work.client_cpu, [&] {
        Crew crew(work);
        const double end = start + static_cast<double>(work.seconds);
        for (long i = 0; i < work.clients; ++i)
            crew.start([&, i] { drive(work, listener, clients[i], end); });
        crew.finish();
    }));
    const double elapsed = seconds() - start;
    over = true;
    close(listener.dial());
    cpu += await(server);

    Histogram all{};
    for (long i = 0; i < work.clients; ++i) {
        for (std::size_t step = 0; step < std::size(all.counts); ++step)
            all.counts[step] += clients[i].times.counts[step];
    }
    report("count", all.total());
    report("rate", all.total() / elapsed);
    report("p50_us", all.percentile(50) * 1e6);
    report("p99_us", all.percentile(99) * 1e6);
    report("cpu_us", cpu / all.total() * 1e6);
}
