// The memory that lanes keep.
#include <sstream>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

// A lane with both ends in this process counts twice.
long lane_pages() {
    long pages = 0;
    std::istringstream maps(read_file("/proc/self/maps"));
    for (std::string line; std::getline(maps, line);) {
        if (line.find("memfd:rspreload-lane") == std::string::npos) continue;
        const std::uintptr_t start = std::stoul(line, nullptr, 16);
        const std::size_t length = std::stoul(&line[line.find('-') + 1], nullptr, 16) - start;
        std::vector<unsigned char> present(length / getpagesize());
        must(unseen_call(SYS_mincore, static_cast<long>(start), static_cast<long>(length),
                         word(present.data())),
             "mincore");
        pages += std::ranges::count(present, 1);
    }
    return pages;
}

constexpr std::size_t burst = 1 << 20;
constexpr long few_pages = 16;

}  // namespace

TEST_CASE("a connection that stays busy gives back the pages of a burst", "[resources][one-host]") {
    const Pair p;
    put_pattern(p.a, burst);
    REQUIRE((lane_pages() > few_pages) == lane_expected());
    take_pattern(p.b, burst);
    REQUIRE(eventually([&] { return talks(p.a, p.b) && lane_pages() < few_pages; }));
}

TEST_CASE("replies that are written in parts need few pages", "[resources][one-host]") {
    const std::size_t body = GENERATE(1000, 3000, 9000);
    const Pair p;
    set_option(p.b, IPPROTO_TCP, TCP_NODELAY, 1);
    const long before = lane_pages();
    for (int i = 0; i < 300; ++i) {
        put(p.a, "q");
        REQUIRE(take(p.b, 1) == "q");
        put_pattern(p.b, 4);
        put_pattern(p.b, body, 4);
        take_pattern(p.a, 4 + body);
    }
    REQUIRE(lane_pages() - before < few_pages);
}

TEST_CASE("a send that needs pages does not wait for another thread's lingering close",
          "[resources][one-host]") {
    const Pair p;
    const Listener listener;
    const Fd lingering = dial_unseen(listener.address);
    fill(lingering);
    set_linger(lingering, 100);
    Fd deaf = listener.accept();
    const Pipe other;
    Background closer([&] { return dup2(other.in, lingering); });
    REQUIRE(closer.blocked());
    put_pattern(p.a, burst);
    REQUIRE(!closer.done());
    deaf.close();
    take_pattern(p.b, burst);
    REQUIRE(closer.get() == lingering);
}

TEST_CASE("a spare that serves short connections gives back the pages of a burst",
          "[resources][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const Listener listener;
    const Child server([&] {
        for (;;) {
            const Fd fd = listener.accept();
            for (char kind = 0; recv(fd, &kind, 1, 0) == 1;)
                put_pattern(fd, kind == 'b' ? burst : 1);
        }
    });
    const auto visit = [&](bool asks_for_burst) {
        const Fd fd = dial(listener.address);
        for (int i = 0; i < 100 || !on_path(fd); ++i) {
            put(fd, "s");
            take_pattern(fd, 1);
        }
        if (!asks_for_burst) return;
        put(fd, "b");
        REQUIRE((!lane_expected() || eventually([] { return lane_pages() > few_pages; })));
        take_pattern(fd, burst);
    };
    for (int i = 0; i < 10; ++i) visit(false);
    visit(true);
    REQUIRE(eventually([&] { return visit(false), lane_pages() < few_pages; }));
}

TEST_CASE("an idle child keeps no pages of the lanes that its parent has closed",
          "[resources][fork][one-host]") {
    constexpr std::size_t size = 1 << 20;
    Remote remote([](int fd) {
        put_pattern(fd, size);
        sleep_ms(20);
        take_pattern(fd, size);
        sleep_forever();
    });
    sleep_ms(20);
    take_pattern(remote.fd, size);
    put_pattern(remote.fd, size);
    sleep_ms(100);
    const Gate closed;
    Child idle([&] {
        closed.wait();
        const long pages = lane_pages();
        REQUIRE((pages != 0) == lane_expected());
        REQUIRE(pages < 8);
    });
    remote.fd.close();
    closed.open();
    REQUIRE(idle.wait() == 0);
}

TEST_CASE("an epoll set that nobody waits for keeps nothing of closed connections",
          "[resources][one-host]") {
    const Epoll set;
    const auto churn = [&](int count) {
        for (int i = 0; i < count; ++i) {
            const Pair p;
            set.add(p.a, EPOLLIN);
        }
        return anonymous_kib();
    };
    const long before = churn(200);
    REQUIRE(churn(600) - before < 300);
}

}  // namespace rs::test
