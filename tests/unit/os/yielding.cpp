// How long, and when, a waiter yields.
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

TEST_CASE("beside a busy program, yields lose few waits and little time", "[os]") {
    constexpr base::Duration slice = 3ms;
    const base::Duration pace = GENERATE(base::Duration(10us), base::Duration(10ms));
    reactor::YieldAllowance allowance;
    int waits = 0;
    int losses = 0;
    for (base::Time time = some_time; time < some_time + 240s; time += pace, ++waits) {
        if (!allowance.allows(time)) continue;
        allowance.lost(time, time + slice);
        time += slice;
        ++losses;
    }
    // It goes on trying, since the program may end.
    CHECK(losses > 10);
    CHECK(losses * 800 < waits);
    CHECK(losses * slice < 8s);
}

TEST_CASE("a hog that comes between a crowd's yields does not get half of the time", "[os]") {
    reactor::YieldAllowance allowance;
    base::Duration lost{};
    int yields = 0;
    for (base::Time time = some_time; time < some_time + 10s; time += 5us) {
        if (!allowance.allows(time)) continue;
        allowance.kept();
        if (++yields % 300 != 0) continue;
        allowance.lost(time, time + 1500us);
        time += 1500us;
        lost += 1500us;
    }
    CHECK(lost < 400ms);
}

TEST_CASE("a passing disturbance does not end yielding", "[os]") {
    reactor::YieldAllowance allowance;
    for (int wait = 0; wait < 10'000; ++wait) allowance.kept();
    for (base::Time time = some_time; time < some_time + 20ms; time += 4ms) {
        allowance.lost(time, time + 3ms);
        CHECK(allowance.allows(time + 3ms));
    }
}

TEST_CASE("processes that lost slices at different times go back to yielding together", "[os]") {
    const auto ban_ends = [](base::Time loss, base::Duration pace) {
        reactor::YieldAllowance allowance;
        allowance.lost(loss - 3ms, loss);
        while (!allowance.allows(loss)) loss += pace;
        return loss;
    };
    const base::Time first = ban_ends(some_time + 5ms, 20us);
    CHECK(ban_ends(some_time + 70ms, 20us) == first);
    CHECK(ban_ends(some_time + 5ms, 100us) == first);
    // This one still owes waits then, and joins those who try next.
    CHECK(ban_ends(some_time + 70ms, 100us) == first + tuning::yield_ban);
}

TEST_CASE("a thread whose yields only put off its sleeps makes few, and tries with the others",
          "[os]") {
    const int answered_in_ten = GENERATE(0, 3);
    reactor::WaitScore score;
    int waits = 0;
    int yields = 0;
    for (base::Time time = some_time; time < some_time + 10s; time += 100us, ++waits) {
        if (time == reactor::end_of_ban(time - 1ns)) CHECK(score.allows(time));
        if (!score.allows(time)) continue;
        ++yields % 10 < answered_in_ten ? score.paid() : score.wasted(time);
    }
    CHECK(yields > 100);
    CHECK(yields * 50 < waits);
}

TEST_CASE("a thread whose yields are mostly answered keeps on, also after a bad patch", "[os]") {
    reactor::WaitScore score;
    for (int wait = 0; wait < 10'000; ++wait) {
        const bool is_vain = wait % 4 == 0 || wait % 1000 > 990;
        is_vain ? score.wasted(some_time) : score.paid();
        REQUIRE(score.allows(some_time));
    }
}

TEST_CASE("patience follows the usual doorbell, within bounds", "[os]") {
    verbs::DoorbellCost cost = after_many(10us);
    CHECK(cost.patience() >= 250us);
    CHECK(cost.patience() <= 400us);
    cost.add(1s);
    CHECK(cost.patience() <= 500us);
    CHECK(verbs::DoorbellCost().patience() == 1600us);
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
