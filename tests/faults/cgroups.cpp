// Programs that fit their cgroup on TCP. The lab runs these, in a guest of their own.
#include <sys/stat.h>

#include <deque>
#include <fstream>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

void write_to(const std::string& path, const std::string& text) {
    std::ofstream file(path);
    expect(static_cast<bool>(file << text << std::flush), "a write to a cgroup");
}

void enter_group(const std::string& file, const std::string& limit) {
    const std::string group = "/sys/fs/cgroup/" + std::to_string(getpid());
    must(mkdir(group.c_str(), 0755), "a new cgroup");
    write_to(group + "/" + file, limit);
    write_to(group + "/cgroup.procs", "0");
}

}  // namespace

TEST_CASE("bursts on many connections do not get their sender killed", "[.own-machine]") {
    constexpr std::size_t burst = 2 << 20;
    constexpr int count = 24;
    pattern(0, 0);
    const Listener listener;
    const Gate sent;
    Child sender([&] {
        enter_group("memory.max", "16M");
        std::deque<Fd> all;
        for (int i = 0; i < count; ++i) follow_promotion(all.emplace_back(dial(listener.address)));
        bool was_refused = false;
        for (const Fd& fd : all) {
            set_nonblocking(fd);
            const std::size_t at_once = moved(send(fd, pattern(0, burst / 2).data(), burst / 2, 0));
            was_refused = was_refused || info(fd).reason == "no_memory";
            sent.open();
            set_nonblocking(fd, false);
            put_pattern(fd, burst - at_once, at_once);
            REQUIRE(take(fd, 1) == "k");
        }
        REQUIRE(was_refused == lane_expected());
    });
    std::deque<Fd> all;
    for (int i = 0; i < count; ++i) lead_promotion(all.emplace_back(listener.accept()));
    for (const Fd& fd : all) {
        sent.wait();
        take_pattern(fd, burst);
        put(fd, "k");
    }
    REQUIRE(sender.wait() == 0);
}

TEST_CASE("backlogs that move to TCP do not get their process killed", "[.own-machine]") {
    constexpr std::size_t backlog = 1 << 20;
    pattern(0, 0);
    Child child([] {
        enter_group("memory.max", "36M");
        std::deque<Pair> pairs;
        for (int i = 0; i < 20; ++i) pairs.emplace_back(Start::leaves_lane);
        for (const Pair& p : pairs) put_pattern(p.a, backlog);
        sleep_ms(500);
        for (const Pair& p : pairs) take_pattern(p.b, backlog);
    });
    REQUIRE(child.wait() == 0);
}

TEST_CASE("a forking server keeps three quarters of its cgroup's tasks", "[.own-machine]") {
    constexpr int limit = 16;
    const Listener listener;
    const Child server([&] {
        enter_group("pids.max", std::to_string(limit));
        std::deque<Child> workers;
        for (;;) {
            const Fd fd = listener.accept();
            workers.emplace_back([&] { echo(fd); });
        }
    });
    std::deque<Fd> all;
    for (int i = 1; i < limit * 3 / 4; ++i) {
        const Fd& fd = all.emplace_back(dial(listener.address));
        REQUIRE(eventually(
            [&] { return echoes(fd) && (on_path(fd) || info(fd).reason == "peer_declined"); }));
    }
    REQUIRE((on_path(all.front()) && on_path(all.back()) != lane_expected()));
}

}  // namespace rs::test
