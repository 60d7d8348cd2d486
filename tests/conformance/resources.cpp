// The library takes nothing that the program needs.
#include <pwd.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <list>
#include <sstream>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// The lines of /proc/self/smaps that start with `field`, for mappings whose name has `name`.
std::vector<std::string> mapping_lines(const std::string& name, const std::string& field) {
    std::vector<std::string> found;
    std::istringstream smaps(read_file("/proc/self/smaps"));
    bool wanted = false;
    for (std::string line; std::getline(smaps, line);) {
        if (line.find('-') < line.find(' ')) wanted = line.find(name) != std::string::npos;
        if (wanted && line.starts_with(field)) found.push_back(line);
    }
    return found;
}

std::size_t lanes_mapped() {
    return mapping_lines("rspreload-lane", "Size:").size();
}

// The library's thread may have a low number for a moment.
constexpr int passing = 1;

void take_numbers_with_sockets(int limit) {
    const int flags = GENERATE(0, int{SOCK_CLOEXEC});
    raise_descriptor_limit(limit);
    set_limit(RLIMIT_NOFILE, limit);
    const Listener listener;
    std::vector<Fd> taken;
    while (taken.empty() || taken.back() < std::min(limit, 32768) - 100)
        taken.emplace_back(must(dup(STDERR_FILENO), "dup"));
    const Pair p(Start::leaves_lane);
    // These fill the pair's gap, and give each of the two calls its turn at each number.
    for (int left = GENERATE(2, 3); left != 0; --left) taken.push_back(tcp_socket());
    int lowest = taken.back() + 1;
    for (bool accepts = false; taken.back() != limit - 1; accepts = !accepts, ++lowest) {
        taken.push_back(accepts ? listener.accept(flags) : dial(listener.address, flags));
        REQUIRE(taken.back() <= lowest + passing);
        REQUIRE(fcntl(taken.back(), F_GETFD) == (flags != 0 ? FD_CLOEXEC : 0));
    }
    REQUIRE(lowest == limit);
    REQUIRE(talks(p.a, p.b));
}

}  // namespace

TEST_CASE("lanes stay out of core dumps, and a child's go when it closes",
          "[resources][one-host]") {
    Pair p;
    REQUIRE(lanes_mapped() == (lane_expected() ? 2 : 0));
    for (const std::string& flags : mapping_lines("rspreload-", "VmFlags:"))
        REQUIRE(flags.find(" dd") != std::string::npos);
    Child child([&] {
        p.a.close();
        p.b.close();
        REQUIRE(lanes_mapped() == 0);
    });
    REQUIRE(child.wait() == 0);
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("searches that begin together share one link", "[resources][one-host]") {
    constexpr int count = 40;
    const Listener listener;
    const Gate searching;
    Child server([&] {
        const Epoll set;
        for (int i = 0; i < count; ++i) {
            const int fd = listener.accept().release();
            set.add(fd, EPOLLIN);
            try_recv(fd, MSG_DONTWAIT);
        }
        searching.open();
        for (epoll_event event{};;) {
            if (epoll_wait(set.fd, &event, 1, -1) == 1) put(event.data.fd, take(event.data.fd, 1));
        }
    });
    std::list<Fd> clients;
    for (int i = 0; i < count; ++i) clients.push_back(dial(listener.address));
    searching.wait();
    // So that the server finds all the hellos at once.
    sleep_ms(glance_ms);
    server.stop();
    for (const Fd& fd : clients) put(fd, "x");
    sleep_ms(glance_ms);
    server.resume();
    for (const Fd& fd : clients) {
        REQUIRE(eventually([&] { return take(fd, 1) == "x" && (put(fd, "x"), on_path(fd)); }));
    }
    // Each end may have offered one.
    const std::size_t links = mapping_lines("rspreload-link", "Size:").size();
    CHECK((lane_expected() ? links == 1 || links == 2 : links == 0));
}

TEST_CASE("a program that is short of mappings keeps those that it has", "[resources][one-host]") {
    if (std::stol(read_file("/proc/sys/vm/max_map_count")) > 2'000'000)
        skip("vm.max_map_count is too high to reach");
    std::list<Pair> pairs;
    for (int i = 0; i < 60; ++i) pairs.emplace_back(Start::unpromoted);
    std::vector<void*> pages;
    pages.reserve(2'000'000);
    const auto map_one = [&] {
        void* page = mmap(nullptr, 4096, pages.size() % 2 != 0 ? PROT_READ : PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page != MAP_FAILED) pages.push_back(page);
        return page != MAP_FAILED;
    };
    while (map_one()) continue;
    for (int i = 0; i < 60; ++i, pages.pop_back()) munmap(pages.back(), 4096);
    for (const Pair& p : pairs) {
        REQUIRE(eventually([&] {
            return talks(p.a, p.b) && (!lane_expected() || info(p.a).reason == "no_mappings");
        }));
    }
    for (int i = 0; i < 40; ++i) REQUIRE(map_one());
}

TEST_CASE("threads that wait on lanes do not keep the program from its descriptors",
          "[resources]") {
    const rlimit limit{128, 128};
    REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    const std::size_t before = exhaust_descriptors();
    std::list<Pair> pairs;
    std::list<Epoll> sets;
    std::list<Background> waiters;
    for (int i = 0; i < 9; ++i) {
        const int fd = pairs.emplace_back(Start::leaves_lane).b;
        const Epoll& set = sets.emplace_back();
        if (i % 3 == 2) set.add(fd, EPOLLIN);
        waiters.emplace_back([i, fd, &set]() -> long {
            return i % 3 == 0 ? try_recv(fd) : i % 3 == 1 ? await(fd, POLLIN) : set.wait_for(fd);
        });
        REQUIRE(waiters.back().blocked());
    }
    REQUIRE(exhaust_descriptors() == before - 3 * waiters.size());
    for (const Pair& p : pairs) put(p.a, "x");
    for (Background& waiter : waiters) REQUIRE(waiter.get() == 1);
}

TEST_CASE("sockets get the lowest free numbers, up to the limit", "[resources]") {
    take_numbers_with_sockets(128);
}

TEST_CASE("sockets get the lowest free numbers, also where the library begins under a high limit",
          "[resources][one-host]") {
    take_numbers_with_sockets(33000);
}

TEST_CASE("a socket that lands above the library's descriptors gets the number below",
          "[resources]") {
    constexpr int limit = 128;
    set_limit(RLIMIT_NOFILE, limit);
    const Listener listener;
    const Fd client = dial(listener.address);
    const Pair p(Start::leaves_lane);
    // By number, so that the library does not see them coming.
    std::list<Fd> taken;
    int next = 0;
    for (; next < limit - 4; ++next) {
        if (fcntl(next, F_GETFD) >= 0) continue;
        if (access(("/proc/self/fd/" + std::to_string(next)).c_str(), F_OK) == 0) break;
        taken.emplace_back(must(dup2(STDERR_FILENO, next), "dup2"));
    }
    const Fd accepted = listener.accept();
    REQUIRE(accepted == next);
    REQUIRE(talks(client, accepted));
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("libc can open its own files as long as the program could", "[resources]") {
    constexpr int limit = 128;
    set_limit(RLIMIT_NOFILE, limit);
    const Pair p(Start::leaves_lane);
    const int kind = GENERATE(0, 1, 2);
    for (std::vector<Fd> taken; taken.empty() || taken.back() != limit - 1;) {
        REQUIRE(getpwuid(0) != nullptr);
        taken.emplace_back(must(kind == 0   ? open("/dev/null", O_RDONLY)
                                : kind == 1 ? dup(STDERR_FILENO)
                                            : epoll_create1(0),
                                "a descriptor"));
        if (taken.back() > limit / 2) REQUIRE(taken.back() <= taken.end()[-2] + 2 * passing + 1);
    }
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("high numbers that the program asks for cost it no lane", "[resources]") {
    constexpr int limit = 256;
    set_limit(RLIMIT_NOFILE, limit);
    const Pair before;
    const Fd last(must(fcntl(STDERR_FILENO, F_DUPFD, limit - 1), "fcntl"));
    const int lowest = Fd(dup(STDERR_FILENO));
    std::list<Fd> copies;
    for (int number = limit - 24; number < limit - 1; ++number)
        copies.emplace_back(must(dup2(STDERR_FILENO, number), "dup2"));
    REQUIRE(Fd(dup(STDERR_FILENO)) <= lowest + passing);
    REQUIRE((on_path(before.a) && talks(before.a, before.b)));
    REQUIRE_NOTHROW(Pair());
}

TEST_CASE("dup2 can take every number below the limit", "[resources]") {
    const rlimit limit{128, 128};
    REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    const Pair p(Start::leaves_lane);
    std::list<Fd> copies;
    for (int number = GENERATE(64, 0); number < 128; ++number) {
        if (fcntl(number, F_GETFD) < 0)
            copies.emplace_back(must(dup2(STDERR_FILENO, number), "dup2"));
    }
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("the limit on descriptors is never changed, not for a moment", "[resources][one-host]") {
    set_limit(RLIMIT_NOFILE, 256);
    Background promoter([] {
        for (int i = 0; i < 30; ++i) const Pair p;
        return 0;
    });
    rlimit seen{256, 0};
    while (!promoter.done() && seen.rlim_cur == 256)
        unseen_call(SYS_prlimit64, 0, RLIMIT_NOFILE, 0, word(&seen));
    REQUIRE(seen.rlim_cur == 256);
    REQUIRE(promoter.get() == 0);
}

TEST_CASE("a program that locks its future memory is not charged for ours",
          "[resources][one-host]") {
    skip_unless_root();
    const auto locked_kib = [] {
        const std::string status = read_file("/proc/self/status");
        return std::stol(status.substr(status.find("VmLck:") + 6));
    };
    pattern(0, 1);
    const Pair p(Start::unpromoted);
    REQUIRE(mlockall(MCL_FUTURE) == 0);
    REQUIRE(Child([] {}).wait() == 0);
    promote(p.a, p.b);
    REQUIRE(locked_kib() < 400);  // malloc's
}

TEST_CASE("a socket that is made during the first fork reaches later children",
          "[resources][one-host]") {
    for (int trial = 0; trial < 40; ++trial) {
        // The program's first fork is the first with a socket, and this process has none.
        Child program([trial] {
            const Listener listener;
            std::atomic<bool> stop{false};
            Background maker([&] {
                for (;;) {
                    Fd fd = tcp_socket();
                    if (stop) return fd.release();
                }
            });
            usleep(200 + 10 * trial);
            stop = true;
            REQUIRE(Child([] { _exit(0); }).wait() == 0);
            const Fd a(static_cast<int>(maker.get()));
            REQUIRE(connect(a, listener.address.get(), listener.address.length) == 0);
            const Fd b = listener.accept();
            const Gate promoted;
            Child elder([&] {
                promoted.wait();
                put(a, "elder");
            });
            promote(a, b);
            promoted.open();
            REQUIRE(take(b, 5) == "elder");
            REQUIRE(elder.wait() == 0);
        });
        REQUIRE(program.wait() == 0);
    }
}

TEST_CASE("a program that locks its present memory is not charged for lanes",
          "[resources][one-host]") {
    skip_unless_root();
    const auto locked_kib = [] {
        must(mlockall(MCL_CURRENT), "mlockall");
        const std::string status = read_file("/proc/self/status");
        munlockall();
        return std::stol(status.substr(status.find("VmLck:") + 6));
    };
    pattern(0, 1);
    const long before = locked_kib();
    const Pair p(Start::leaves_lane);
    REQUIRE(locked_kib() - before < 2048);  // a lane is 8.6 MiB at each end
    promote(p.a, p.b);
}

TEST_CASE("select stops at the end of a set that holds the program's descriptors",
          "[resources][one-host]") {
    raise_descriptor_limit(8192);
    const Pair p;
    put(p.a, "x");
    await_queued(p.b, 1);
    const Pipe pipe;
    REQUIRE(write(pipe.in, "x", 1) == 1);
    // The kernel's table ends at the next power of two.
    for (const int highest : {100, 1500}) {
        const Fd high(must(dup2(pipe.out, highest), "dup2"));
        for (const int count : {3000, 8000, 8192, INT_MAX}) {
            std::vector<unsigned char> bits(8192, 0xff);
            const int length = highest < 1024 ? 128 : 256;
            std::fill_n(bits.begin(), length, 0);
            for (const int fd : {+p.b, highest}) bits[fd / 8] |= 1 << fd % 8;
            const std::vector<unsigned char> before = bits;
            auto* readable = reinterpret_cast<fd_set*>(bits.data());
            REQUIRE(result(select(count, readable, nullptr, nullptr, nullptr)) == 2);
            REQUIRE(bits == before);
        }
    }
}

TEST_CASE("a program that lowers its address space gets back its lanes' share",
          "[resources][one-host]") {
    const Pair p(Start::leaves_lane);
    set_limit(RLIMIT_AS, 1UL << 30);
    REQUIRE(talks(p.a, p.b));
    REQUIRE(mapping_lines("rspreload-lane", "Size:").empty());
}

TEST_CASE("mlockall needs no room in its limit for the library", "[resources][one-host]") {
    const auto locks_under = [](long kib, bool with_library) {
        const std::string path = helper("locking-program");
        Child program([&] {
            if (!with_library) unsetenv("LD_PRELOAD");
            execl(path.c_str(), path.c_str(), std::to_string(kib).c_str(), nullptr);
        });
        return program.wait();
    };
    long enough = 1024;
    while (locks_under(enough, false) == ENOMEM) enough += 256;
    // libgcc_s, and malloc's first arena.
    REQUIRE(locks_under(enough + 512, true) == 0);
    REQUIRE(locks_under(enough - 512, true) == ENOMEM);
}

TEST_CASE("passed descriptors arrive until the program's limit", "[resources]") {
    set_limit(RLIMIT_NOFILE, 128);
    const std::size_t room = 128 - descriptor_count();
    const Pair p(Start::leaves_lane);
    const UnixPair channel;
    std::vector<Fd> received;
    while (received.size() < room - 4) {
        send_descriptor(channel.a, STDERR_FILENO);
        received.push_back(receive_descriptor(channel.b));
    }
    REQUIRE(talks(p.a, p.b));
}

}  // namespace rs::test
