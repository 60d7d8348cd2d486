// sockperf's and iperf3's work over AF_UNIX, which neither of them speaks.
//
// usage: unix-pair ping-pong|stream BYTES SECONDS SERVER_CPU CLIENT_CPU
#include <sys/wait.h>

#include "bench/support.hpp"

using namespace rs::bench;

namespace {

void serve(int fd, std::size_t size, bool echo) {
    std::vector<char> buffer(std::max<std::size_t>(size, 65536));
    while (echo && read_exactly(fd, buffer.data(), size)) write_all(fd, buffer.data(), size);
    while (check(read(fd, buffer.data(), buffer.size()), "read") > 0) {
    }
}

// Returns how many messages it sent.
double drive(int fd, std::size_t size, bool echo, double duration) {
    std::vector<char> buffer(size);
    std::vector<double> one_way_us;
    double count = 0;
    const double start = seconds();
    for (double now = start; now < start + duration; ++count) {
        write_all(fd, buffer.data(), size);
        if (echo && !read_exactly(fd, buffer.data(), size)) die("the server has gone");
        const double before = now;
        now = seconds();
        if (echo) one_way_us.push_back((now - before) / 2 * 1e6);
    }
    report("rate", count / (seconds() - start));
    if (echo) {
        report("p50_us", percentile(one_way_us, 50));
        report("p99_us", percentile(one_way_us, 99));
    }
    return count;
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 6) die("usage: unix-pair ping-pong|stream BYTES SECONDS SERVER_CPU CLIENT_CPU");
    const bool echo = std::strcmp(argv[1], "ping-pong") == 0;
    const std::size_t size = std::atol(argv[2]);
    int ends[2];
    check(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "socketpair");
    const pid_t server = fork_peer();
    if (server == 0) {
        pin(std::atoi(argv[4]));
        close(ends[1]);
        serve(ends[0], size, echo);
        return 0;
    }
    pin(std::atoi(argv[5]));
    clockid_t server_clock{};
    clock_getcpuclockid(server, &server_clock);
    const double count = drive(ends[1], size, echo, std::atof(argv[3]));
    report("cpu_us", (seconds(CLOCK_PROCESS_CPUTIME_ID) + seconds(server_clock)) / count * 1e6);
    close(ends[1]);
    waitpid(server, nullptr, 0);
}
