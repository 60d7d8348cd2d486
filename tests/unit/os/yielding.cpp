// How long, and when, a waiter yields to a soft device.
#include "core/reactor/yield_allowance.hpp"
#include "core/verbs/doorbell_cost.hpp"
#include "tests/unit/catch.hpp"

namespace {

using namespace rs;
using namespace std::chrono_literals;

constexpr base::Time some_time{1h};

verbs::DoorbellCost after_many(base::Duration sample) {
    verbs::DoorbellCost cost;
    for (int i = 0; i < 32; ++i) cost.add(sample);
    return cost;
}

}  // namespace

TEST_CASE("beside a busy program, yields lose a small share of the time", "[os]") {
    constexpr base::Duration slice = 3ms;
    reactor::YieldAllowance allowance;
    base::Duration lost{};
    for (base::Time time = some_time; time < some_time + 60s; time += 100us) {
        if (!allowance.allows(time)) continue;
        time += slice;
        lost += slice;
        allowance.lost(slice, time);
    }
    CHECK(lost > 1s);
    CHECK(lost < 1300ms);
}

TEST_CASE("one lost slice does not end yielding, and a long stop ends it briefly", "[os]") {
    reactor::YieldAllowance allowance;
    allowance.lost(4ms, some_time);
    CHECK(allowance.allows(some_time));
    allowance.lost(10min, some_time + 10min);
    CHECK_FALSE(allowance.allows(some_time + 10min));
    CHECK(allowance.allows(some_time + 10min + 100ms));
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
