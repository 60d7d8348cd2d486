// What the benchmark programs share. They use only libc, as any unmodified program does, and print
// their figures as "name value" lines.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <vector>

#include "rspreload.h"

namespace rs::bench {

[[noreturn]] inline void die(const char* why) {
    std::fprintf(stderr, "%s\n", why);
    std::exit(1);
}

template <typename T>
T check(T result, const char* call) {
    if (result >= 0) return result;
    std::perror(call);
    std::exit(1);
}

inline double seconds(clockid_t clock = CLOCK_MONOTONIC) {
    timespec time{};
    clock_gettime(clock, &time);
    return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

inline void report(const char* name, double value) {
    std::printf("%s %.9g\n", name, value);
    std::fflush(stdout);
}

inline double percentile(std::vector<double>& values, double percent) {
    const auto place = values.begin() + static_cast<long>((values.size() - 1) * percent / 100);
    std::nth_element(values.begin(), place, values.end());
    return *place;
}

inline void pin(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    check(sched_setaffinity(0, sizeof set, &set), "sched_setaffinity");
}

// Forks a process that does not outlive this one.
inline pid_t fork_peer() {
    const pid_t pid = check(fork(), "fork");
    if (pid == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pid;
}

// False at the end of the stream.
inline bool read_exactly(int fd, char* data, std::size_t size) {
    while (size > 0) {
        const ssize_t count = check(read(fd, data, size), "read");
        if (count == 0) return false;
        data += count;
        size -= count;
    }
    return true;
}

inline void write_all(int fd, const char* data, std::size_t size) {
    if (check(write(fd, data, size), "write") != static_cast<ssize_t>(size)) die("short write");
}

inline bool on_lane(int fd) {
    rspreload_info info{};
    socklen_t length = sizeof info;
    if (getsockopt(fd, RSPRELOAD_SOL, RSPRELOAD_INFO, &info, &length) != 0) {
        die("the library is not loaded");
    }
    return std::strcmp(info.send_path, "kernel") != 0 &&
           std::strcmp(info.receive_path, "kernel") != 0;
}

// A TCP listener on loopback.
class Listener {
public:
    Listener() {
        socklen_t length = sizeof address_;
        check(bind(fd_, address(), length), "bind");
        check(listen(fd_, SOMAXCONN), "listen");
        check(getsockname(fd_, address(), &length), "getsockname");
    }

    int dial() {
        const int fd = check(socket(AF_INET, SOCK_STREAM, 0), "socket");
        check(connect(fd, address(), sizeof address_), "connect");
        return without_delay(fd);
    }
    [[nodiscard]] int answer() const {
        return without_delay(check(accept(fd_, nullptr, nullptr), "accept"));
    }
    [[nodiscard]] int fd() const { return fd_; }

private:
    sockaddr* address() { return reinterpret_cast<sockaddr*>(&address_); }
    static int without_delay(int fd) {
        const int on = 1;
        check(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
        return fd;
    }

    int fd_ = check(socket(AF_INET, SOCK_STREAM, 0), "socket");
    sockaddr_in address_{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
};

}  // namespace rs::bench
