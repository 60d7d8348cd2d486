// How often a backlog is looked at.
#include "core/stream/tick_pace.hpp"

#include "tests/unit/catch.hpp"

namespace {

using namespace rs;
using namespace std::chrono_literals;
using Next = stream::TickPace::Next;

// A lane with a one-byte write after each gap.
struct SteadyWriter {
    explicit SteadyWriter(base::Duration its_gap) : gap(its_gap) {}

    // Waits for the tick that was asked for.
    Next tick(bool reader_keeps_up = true) {
        if (next == Next::after_write) time = (time / gap + 1) * gap;
        time += next == Next::slow       ? tuning::idle_time
                : next == Next::trusting ? tuning::trusting_tick
                                         : tuning::tick;
        const std::uint64_t written = time / gap;
        if (reader_keeps_up) taken = written;
        return next = pace.after({base::Time(time), taken, taken != written, {}}, written, written);
    }
    int ticks_in(base::Duration length) {
        int count = 0;
        for (const base::Duration end = time + length; time < end; ++count) tick();
        return count;
    }

    stream::TickPace pace;
    base::Duration gap;
    base::Duration time{};
    std::uint64_t taken = 0;
    Next next = Next::after_write;
};

}  // namespace

TEST_CASE("a sparse lane is looked at once a second", "[stream]") {
    SteadyWriter writer(GENERATE(20ms, 50ms, 300ms, 900ms));
    writer.ticks_in(10s);
    CHECK(writer.ticks_in(60s) == 60);
}

TEST_CASE("a busy lane is looked at a few times a second", "[stream]") {
    SteadyWriter writer(GENERATE(10us, 1000us, 10'000us));
    writer.ticks_in(1s);
    CHECK(writer.ticks_in(60s) == 400);
}

TEST_CASE("a reader that stops is looked at often, also for a while after", "[stream]") {
    SteadyWriter writer(GENERATE(1ms, 20ms));
    writer.ticks_in(10s);
    for (int i = 0; i < 3; ++i) CHECK(writer.tick(false) == Next::quick);
    for (int i = 0; i < 3; ++i) CHECK(writer.tick() == Next::quick);
}
