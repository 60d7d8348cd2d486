// waiting-program SET FD: succeeds if an inherited epoll set reports FD within ten seconds.
#include <sys/epoll.h>

#include <cstdlib>

int main(int /*argc*/, char** argv) {
    epoll_event event{};
    const auto set = static_cast<int>(std::strtol(argv[1], nullptr, 10));
    const bool reports = epoll_wait(set, &event, 1, 10'000) == 1;
    return reports && event.data.fd == std::strtol(argv[2], nullptr, 10) ? 0 : 1;
}
