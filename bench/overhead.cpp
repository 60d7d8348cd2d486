// What the library costs where it does nothing, and whether threads get in each other's way.
//
// usage: overhead call SECONDS | load SECONDS LIBRARY | threads SECONDS CPU CPU
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <string>
#include <thread>

#include "bench/support.hpp"

using namespace rs::bench;

namespace {

// The median, over pairs of runs made back to back, of how much longer `with` takes.
template <typename Without, typename With>
double extra_seconds(double duration, Without without, With with) {
    const auto time = [](auto work) {
        const double start = seconds();
        work();
        return seconds() - start;
    };
    std::vector<double> differences;
    for (const double end = seconds() + duration; seconds() < end;) {
        const double first = time(without);
        const double middle = time(with) + time(with);
        differences.push_back((middle - first - time(without)) / 2);
    }
    return percentile(differences, 50);
}

void measure_call(double duration) {
    using Read = ssize_t (*)(int, void*, std::size_t);
    // Every look-up of read() itself finds the hook.
    const auto direct = reinterpret_cast<Read>(dlsym(RTLD_DEFAULT, "__read_nocancel"));
    const auto hooked = reinterpret_cast<Read>(dlsym(RTLD_DEFAULT, "read"));
    if (dlsym(RTLD_DEFAULT, "rsocket") == nullptr) die("the library is not loaded");
    const Listener listener;  // so that the descriptor table is in use
    const int fd = check(open("/dev/null", O_RDONLY), "open");
    constexpr int batch = 1000;
    const auto calls_of = [fd](Read function) {
        return [=] {
            char byte = 0;
            for (int i = 0; i < batch; ++i) function(fd, &byte, 1);
        };
    };
    report("call_ns", extra_seconds(duration, calls_of(direct), calls_of(hooked)) / batch * 1e9);
}

void measure_load(double duration, const std::string& library) {
    const auto run_true_with = [](std::string variable) {
        return [variable]() mutable {
            char path[] = "/bin/true";
            char* const arguments[] = {path, nullptr};
            char* const environment[] = {variable.data(), nullptr};
            pid_t pid = 0;
            int status = 1;
            if (posix_spawn(&pid, path, nullptr, nullptr, arguments, environment) == 0) {
                waitpid(pid, &status, 0);
            }
            if (status != 0) die("/bin/true failed");
        };
    };
    report("load_ms", 1e3 * extra_seconds(duration, run_true_with("LD_PRELOAD="),
                                          run_true_with("LD_PRELOAD=" + library)));
}

// Both ends belong to one thread, so that two cores can run two independent connections.
class Connection {
public:
    explicit Connection(Listener& listener) : ends_{listener.dial(), listener.answer()} {
        for (const double deadline = seconds() + 30; !on_lane(ends_[0]) || !on_lane(ends_[1]);) {
            if (seconds() > deadline) die("the connection was not promoted in 30 s");
            round_trip();
        }
    }

    [[nodiscard]] double rate(int cpu, double duration) const {
        pin(cpu);
        const double start = seconds();
        double count = 0;
        for (; seconds() < start + duration; count += 1000) {
            for (int i = 0; i < 1000; ++i) round_trip();
        }
        return count / (seconds() - start);
    }

private:
    void round_trip() const {
        char message[64] = {};
        for (const int from : {0, 1}) {
            write_all(ends_[from], message, sizeof message);
            read_exactly(ends_[1 - from], message, sizeof message);
        }
    }

    int ends_[2];
};

// The same work in two processes is the baseline: it has whatever the cores themselves share.
void measure_threads(double duration, const int (&cpus)[2]) {
    const auto connect = [] {
        Listener listener;
        return Connection(listener);
    };
    const pid_t other = fork_peer();
    const Connection first = connect();
    if (other == 0) _exit(first.rate(cpus[1], 2 * duration) > 0 ? 0 : 1);
    const double beside_process = first.rate(cpus[0], duration);
    kill(other, SIGKILL);
    waitpid(other, nullptr, 0);

    const Connection second = connect();
    std::thread thread([&] { static_cast<void>(second.rate(cpus[1], duration)); });
    report("thread_ratio", first.rate(cpus[0], duration) / beside_process);
    thread.join();
}

}  // namespace

int main(int argc, char** argv) {
    const std::string what = argc > 2 ? argv[1] : "";
    if (what == "call" && argc == 3) {
        measure_call(std::atof(argv[2]));
    } else if (what == "load" && argc == 4) {
        measure_load(std::atof(argv[2]), argv[3]);
    } else if (what == "threads" && argc == 5) {
        measure_threads(std::atof(argv[2]), {std::atoi(argv[3]), std::atoi(argv[4])});
    } else {
        die("usage: overhead call SECONDS | load SECONDS LIBRARY | threads SECONDS CPU CPU");
    }
}
