// How long, and when, a waiter yields.
#include "core/reactor/yield_allowance.hpp"
#include "core/verbs/doorbell_cost.hpp"
#include "tests/unit/catch.hpp"

namespace {

using namespace rs;
using namespace std::chrono_literals;

verbs::DoorbellCost after_many(base::Duration sample) {
    verbs::DoorbellCost cost;
    for (int i = 0; i < 32; ++i) cost.add(sample);
    return cost;
}

}  // namespace

TEST_CASE("beside a busy program, few waits lose a time slice to a yield", "[os]") {
    reactor::YieldAllowance allowance;
    int losses = 0;
    for (int wait = 1; wait <= 1'000'000; ++wait) {
        if (!allowance.allows()) continue;
        allowance.lost();
        REQUIRE(++losses <= 1 + wait / 200);
    }
    // It goes on trying, since the program may end.
    CHECK(losses > 15);
    CHECK(losses < 25);
}

TEST_CASE("a lost slice now and then ends yielding only briefly", "[os]") {
    reactor::YieldAllowance allowance;
    int refused = 0;
    for (int wait = 0; wait < 1'000'000; ++wait) {
        if (!allowance.allows()) {
            ++refused;
        } else if (wait % 10'000 == 0) {
            allowance.lost();
        } else {
            allowance.kept();
        }
    }
    CHECK(refused > 0);
    CHECK(refused < 30'000);
}

TEST_CASE("patience follows the usual doorbell, within bounds", "[os]") {
    verbs::DoorbellCost cost = after_many(10us);
    CHECK(cost.patience() >= 250us);
    CHECK(cost.patience() <= 400us);
    cost.add(1s);
    CHECK(cost.patience() <= 500us);
    CHECK(after_many(0s).patience() == 32us);
    CHECK(after_many(1s).patience() == 1600us);
}

TEST_CASE("the first doorbells are timed, and then a few", "[os]") {
    verbs::DoorbellCost cost;
    int timed = 0;
    for (int i = 0; i < 32; ++i) timed += cost.wants_sample() ? 1 : 0;
    CHECK(timed == 32);
    for (int i = 0; i < 1600; ++i) timed += cost.wants_sample() ? 1 : 0;
    CHECK(timed == 132);
}
