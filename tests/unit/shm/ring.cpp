#include "core/shm/ring.hpp"

#include <algorithm>
#include <random>
#include <thread>
#include <vector>

#include "core/guest/mapping.hpp"
#include "tests/unit/catch.hpp"

namespace {

using namespace rs;
using namespace rs::shm;

std::byte byte_at(std::uint64_t offset) {
    return static_cast<std::byte>(offset ^ offset >> 8 ^ offset >> 17);
}

struct Pair {
    Pipe pipe{};
    guest::Mapping memory = guest::Mapping::anonymous(main_size + spill_size);
    Rings rings{memory.data(), memory.data() + main_size};
    Writer writer{pipe, rings};
    Reader reader{pipe, rings};
    Alarms readers_alarms = 0;
    Alarms writers_alarms = 0;

    std::size_t write(std::size_t length) {
        std::vector<std::byte> bytes(length);
        for (std::size_t i = 0; i < length; ++i) bytes[i] = byte_at(writer.written() + i);
        const iovec vector{bytes.data(), length};
        Cursor data(&vector, length);
        while (!data.empty() && writer.write(data, false, readers_alarms) != 0) {
        }
        return length - data.remaining();
    }

    // How many bytes came, or -1 if one was wrong.
    long read(std::size_t length) {
        const std::uint64_t start = reader.consumed();
        std::vector<std::byte> bytes(length);
        const iovec vector{bytes.data(), length};
        Cursor data(&vector, length);
        reader.poll();
        while (!data.empty() && reader.readable() != 0) reader.consume(data, false, writers_alarms);
        const std::size_t count = length - data.remaining();
        for (std::size_t i = 0; i < count; ++i) {
            if (bytes[i] != byte_at(start + i)) return -1;
        }
        return static_cast<long>(count);
    }
};

}  // namespace

TEST_CASE("light traffic stays in the ring's first page", "[shm]") {
    Pair p;
    for (int i = 0; i < 1000; ++i) {
        REQUIRE(p.write(100) == 100);
        REQUIRE(p.read(100) == 100);
    }
    CHECK(p.writer.pages().populated.size() == 4096);
    CHECK(std::all_of(p.rings.main + 4096, p.rings.main + main_size,
                      [](std::byte b) { return b == std::byte{}; }));
}

TEST_CASE("messages that are written in parts do not walk through the ring", "[shm]") {
    const auto [body, trailer, is_answered] = GENERATE(table<long, long, bool>(
        {{16'000, 0, false}, {16'000, 7, true}, {1000, 0, true}, {1000, 7, true}}));
    Pair p;
    for (int i = 0; i < 500; ++i) {
        if (is_answered) p.writer.peer_answered();
        const auto size = static_cast<long>(p.write(3) + p.write(body) + p.write(trailer));
        REQUIRE(p.read(size) == 3 + body + trailer);
    }
    CHECK(p.writer.pages().populated.size() <= 16384);
}

TEST_CASE("a trim frees pages only if they hold nothing, and half have gone unused", "[shm]") {
    Pair p;
    const auto passes = [&](long size) {
        return p.write(size) == std::size_t(size) && p.read(size) == size;
    };
    const auto pages_after_trim = [&] {
        return p.writer.trim(), p.writer.pages().populated.size();
    };
    REQUIRE(passes(1 << 20));
    CHECK(pages_after_trim() == 1 << 20);
    REQUIRE(passes(600'000));
    CHECK(pages_after_trim() == 1 << 20);
    REQUIRE(p.write(100) == 100);
    CHECK(pages_after_trim() == 1 << 20);
    REQUIRE((p.read(100) == 100 && passes(100'000)));
    CHECK(pages_after_trim() == 0);
    CHECK(passes(1 << 20));
}

TEST_CASE("small writes that lap the main ring leave its unread bytes alone", "[shm]") {
    const std::size_t size = GENERATE(1, 64, 100, 511);
    const std::size_t gap = GENERATE(0, 70, 600);
    Pair p;
    REQUIRE(p.write(main_size - gap) == main_size - gap);
    bool intact = true;
    while (intact && p.writer.written() < main_size + 3 * std::size_t{4096}) {
        intact = p.read(size) == static_cast<long>(size) && p.write(size) == size;
    }
    CHECK(intact);
    CHECK(p.pipe.spill_from == no_spill);
    CHECK(p.read(main_size) == static_cast<long>(main_size - gap));
}

TEST_CASE("a reader that pauses makes the pipe spill, and catching up ends it", "[shm]") {
    Pair p;
    REQUIRE(p.write(spill_size + 5) == spill_size);
    CHECK(p.pipe.spill_from == main_size);
    CHECK_FALSE(p.writer.has_room());
    REQUIRE(p.read(spill_size) == spill_size);
    REQUIRE(p.write(10) == 10);
    CHECK(p.pipe.spill_from == no_spill);
    CHECK(p.read(100) == 10);
}

TEST_CASE("a sleeper is rung once, and a writer only when a third is free", "[shm]") {
    Pair p;
    p.writer.set_limit(3000);
    p.pipe.reader_alarms = futex_alarm | 4;
    REQUIRE(p.write(1) == 1);
    CHECK(std::exchange(p.readers_alarms, 0) == (futex_alarm | 4));
    REQUIRE(p.write(5000) == 2999);
    CHECK(p.readers_alarms == 0);
    p.pipe.writer_alarms = 2;
    p.writer.want_room();
    REQUIRE(p.read(999) == 999);
    CHECK(p.writers_alarms == 0);
    REQUIRE(p.read(1) == 1);
    CHECK(p.writers_alarms == 2);
}

TEST_CASE("a byte goes to the reader or to the resend, never to both", "[shm]") {
    Pair p;
    p.writer.commit(1000);
    p.reader.reload();
    REQUIRE(p.write(100) == 100);
    REQUIRE(p.read(30) == 30);
    const SharedLane::Claim claim = p.writer.claim(1);
    CHECK(claim.from == 30);
    CHECK(claim.from + claim.skew == 1000);
    CHECK(p.read(20) == 0);
    CHECK(p.reader.stale());
    CHECK(p.writer.retained(30).size() == 70);
    CHECK(p.writer.retained(30).front() == byte_at(30));

    SECTION("what TCP does not take stays readable, after what it took") {
        p.writer.resent(claim, 40);
        p.reader.reload();
        CHECK(p.reader.tcp_offset() == 1010);
        CHECK(p.read(100) == 60);
    }
    SECTION("the next claimant learns that the last was interrupted") {
        const SharedLane::Claim next = p.writer.claim(GENERATE(1, 2));
        CHECK(next.interrupted);
        CHECK(next.skew == claim.skew);
    }
    SECTION("one that has lost its turn can neither end the next claim nor undo its work") {
        const SharedLane::Claim next = p.writer.claim(2);
        p.writer.resent(p.writer.claim(1), 30);
        p.reader.reload();
        CHECK(p.reader.claimed());
        p.writer.resent(next, 60);
        p.writer.resent(claim, 40);
        p.reader.reload();
        CHECK(p.reader.tcp_offset() == 1030);
        CHECK(p.read(100) == 40);
    }
    SECTION("a reader recovers what a dead sender's reset has discarded") {
        if (GENERATE(false, true)) p.writer.resent(claim, 100);
        CHECK_FALSE(p.reader.recover(999));
        REQUIRE(p.reader.recover(1025));
        p.reader.reload();
        CHECK(p.reader.consumed() == 55);
        CHECK(p.read(100) == 45);
    }
}

TEST_CASE("a second holder closes the pipe, and finds the first one's bytes", "[shm]") {
    Pair p;
    REQUIRE(p.write(100) == 100);
    Writer heir(p.pipe, p.rings);
    heir.close();
    CHECK(p.write(1) == 0);
    CHECK(heir.backlog() == 100);
    CHECK(heir.retained(99).front() == byte_at(99));
    p.reader.reload();
    CHECK(p.reader.closed());
    CHECK(p.read(200) == 100);
}

TEST_CASE("offsets that cannot be true mark the pipe corrupt", "[shm]") {
    Pair p;
    REQUIRE(p.write(100) == 100);
    REQUIRE(p.read(50) == 50);
    p.pipe.written = GENERATE(std::uint64_t{49}, spill_size + 51, ~Pipe::closed);
    CHECK_FALSE(p.reader.poll());
    REQUIRE(p.reader.stale());
    p.reader.reload();
    CHECK(p.reader.corrupt());
    p.pipe.consumed = 101;
    p.writer.backlog();
    CHECK(p.writer.corrupt());
}

TEST_CASE("two threads pass a stream through one pipe", "[shm][concurrent]") {
    constexpr std::uint64_t total = 6 << 20;
    Pair p;
    p.writer.set_limit(main_size * 3);
    std::thread writer([&] {
        std::minstd_rand random(1);
        while (p.writer.written() < total) {
            const std::size_t size = std::min<std::uint64_t>(1 + random() % (1U << random() % 17),
                                                             total - p.writer.written());
            if (p.write(size) == 0) std::this_thread::yield();
        }
    });
    std::minstd_rand random(2);
    bool intact = true;
    while (p.reader.consumed() < total) {
        const long count = p.read(1 + random() % (1U << random() % 17));
        intact = intact && count >= 0;
        if (count == 0) std::this_thread::yield();
    }
    writer.join();
    CHECK(intact);
}
