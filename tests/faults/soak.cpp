// Long runs with default settings, whose memory and descriptor counts must level off.
#include "tests/support/test.hpp"

namespace rs::test {
namespace {

struct Level {
    long kib = resident_kib();
    std::size_t descriptors = descriptor_count();
    std::size_t mappings = mapping_count();
};

// Calls `tenth` ten times, and compares the level after the second with that after the last.
void stay_level(const char* who, const std::function<void()>& tenth) {
    tenth();
    tenth();
    const Level early;
    for (int i = 2; i < 10; ++i) tenth();
    const Level late;
    std::printf("%s: %ld to %ld KiB resident, %zu to %zu descriptors, %zu to %zu mappings\n", who,
                early.kib, late.kib, early.descriptors, late.descriptors, early.mappings,
                late.mappings);
    // A lane or the service thread may be in either picture and not in the other.
    REQUIRE(late.kib < early.kib + 8192);
    REQUIRE(late.descriptors < early.descriptors + 16);
    REQUIRE(late.mappings < early.mappings + 32);
}

}  // namespace

TEST_CASE("RSTEST_CONNECTIONS connections, one in 50 of them busy", "[soak]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const std::uint64_t count = setting("RSTEST_CONNECTIONS", 20'000);
    const Listener listener;
    Child server([&] {
        const Epoll set;
        stay_level("server", [&] {
            for (std::uint64_t i = 0; i < count / 10; ++i) {
                const Fd fd = listener.accept();
                set.add(fd, EPOLLIN);
                expect(set.wait_for(fd) == EPOLLIN, "a request");
                if (i % 50 == 0) follow_promotion(fd);
                put(fd, take(fd, 4));
            }
        });
    });
    stay_level("client", [&] {
        for (std::uint64_t i = 0; i < count / 10; ++i) {
            const Fd fd = dial(listener.address);
            if (i % 50 == 0) {
                for (int call = 0; call < 1000 && !on_path(fd); ++call) put(fd, "?"), take(fd, 1);
                lead_promotion(fd);
            }
            expect(echoes(fd) && try_recv(fd) == 0, "a reply, then EOF");
        }
    });
    REQUIRE(server.wait() == 0);
}

TEST_CASE("RSTEST_MIB mebibytes through a reader that pauses", "[soak][field]") {
    restart_with({"RS_PROMOTE_AFTER"});
    const std::uint64_t tenth = setting("RSTEST_MIB", 4000) / 10 << 20;
    const Listener listener;
    std::uint64_t offset = 0;
    Child writer([&] {
        const Fd fd = dial(listener.address);
        stay_level("writer",
                   [&] { put_pattern(fd, tenth, std::exchange(offset, offset + tenth)); });
    });
    const Fd fd = listener.accept();
    Random random(first_seed());
    stay_level("reader", [&] {
        for (const std::uint64_t end = offset + tenth; offset < end;) {
            const std::uint64_t burst =
                std::min<std::uint64_t>(random.below(128 << 20), end - offset);
            take_pattern(fd, burst, std::exchange(offset, offset + burst));
            sleep_ms(static_cast<int>(random.size(7)));
        }
    });
    REQUIRE(try_recv(fd) == 0);
    REQUIRE(writer.wait() == 0);
    std::printf("%lu bytes, %lu of them by the kernel\n", offset, kernel_received(fd));
    if (lane_expected()) REQUIRE(kernel_received(fd) < offset / 5);
}

}  // namespace rs::test
