#include "core/shm/store_choice.hpp"

#include "tests/unit/catch.hpp"

namespace {

using rs::base::Duration;
using rs::shm::StoreChoice;
using namespace std::chrono_literals;

constexpr unsigned all_but_a_trial = StoreChoice::period - StoreChoice::trial;

// Returns how many pieces of one period went past the cache. Every `stall_every`th cached one
// stalls.
unsigned run_period(StoreChoice& choice, Duration cached, Duration past_cache,
                    unsigned stall_every = StoreChoice::period) {
    unsigned past = 0;
    for (unsigned piece = 1; piece <= StoreChoice::period; ++piece) {
        Duration time = piece % stall_every == 0 ? 10ms : cached;
        if (choice.past_cache()) {
            time = past_cache;
            ++past;
        }
        choice.on_piece(32768, choice.timed() ? time : Duration{});
    }
    return past;
}

}  // namespace

TEST_CASE("large writes take the faster way, and follow it when it changes", "[shm]") {
    StoreChoice choice;
    CHECK_FALSE(choice.past_cache());
    CHECK(run_period(choice, 1us, 3us) == StoreChoice::trial);
    CHECK(run_period(choice, 16us, 3us) == all_but_a_trial);
    CHECK(run_period(choice, 1us, 3us) == StoreChoice::trial);
}

TEST_CASE("neither a near tie nor a few stalls send writes past the cache", "[shm]") {
    StoreChoice choice;
    CHECK(run_period(choice, 3300ns, 3us) == StoreChoice::trial);
    CHECK(run_period(choice, 1us, 3us, 4) == StoreChoice::trial);
}
