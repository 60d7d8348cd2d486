// When and how a waiter is moved off its peer's CPU.
#include "core/reactor/parting.hpp"

#include <thread>

#include "core/guest/filter.hpp"
#include "core/reactor/cpu_list.hpp"
#include "core/reactor/cpu_quota.hpp"
#include "core/reactor/service.hpp"
#include "tests/unit/catch.hpp"

namespace {

using namespace rs;
using namespace std::chrono_literals;

std::vector<int> members_of(const cpu_set_t& cpus) {
    std::vector<int> members;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (CPU_ISSET(cpu, &cpus)) members.push_back(cpu);
    }
    return members;
}

std::vector<int> own_cpus() {
    cpu_set_t cpus{};
    sched_getaffinity(0, sizeof cpus, &cpus);
    return members_of(cpus);
}

struct Waiter {
    reactor::PartingPace pace;
    base::Time time{1h};

    // Returns how many partings are due in that many waits on the peer's CPU.
    int waits(int count, base::Duration each) {
        int partings = 0;
        while (count-- != 0) {
            partings += pace.is_due(time += each + 1ns) ? 1 : 0;
            pace.waited_together(each);
        }
        return partings;
    }

    bool is_quick_with(base::Duration work, bool sleeps) {
        for (int i = 0; i < 100; ++i) {
            pace.wait_ends(time += 10us, sleeps);
            pace.wait_begins(time += work);
        }
        return pace.is_quick();
    }
};

// Keeps the service thread, as a lane would.
struct ServiceKeeper final : base::RefCounted {
    reactor::Task task{*this, [] {}};
};

}  // namespace

TEST_CASE("lists of CPUs are read as sysfs writes them", "[os]") {
    const auto parsed = [](const char* text) { return members_of(reactor::parse_cpu_list(text)); };
    CHECK(parsed("0\n") == std::vector{0});
    CHECK(parsed("0-2,5,8-9\n") == std::vector{0, 1, 2, 5, 8, 9});
    CHECK(parsed("1022-4095") == std::vector{1022, 1023});
    CHECK(parsed("\n").empty());
    CHECK(parsed("").empty());
}

TEST_CASE("a thread is quick if it works for less time than its switches take", "[os]") {
    Waiter waiter;
    CHECK(waiter.is_quick_with(500ns, false));
    CHECK_FALSE(waiter.is_quick_with(3us, false));
    CHECK(waiter.is_quick_with(3us, true));
    CHECK_FALSE(waiter.is_quick_with(20us, true));
}

TEST_CASE("parting is not tried in a crowd, and ever more seldom where it does not pay", "[os]") {
    Waiter waiter;
    CHECK(waiter.waits(100'000, 100us) == 0);
    CHECK(waiter.waits(200, 10us) == 0);
    CHECK(waiter.waits(200, 10us) == 1);
    CHECK(waiter.waits(1'000'000, 10us) < 15);
    for (unsigned i = 0; i < tuning::spins_worth_parting; ++i) waiter.pace.waited_apart(true);
    CHECK(waiter.waits(400, 10us) == 1);
}

TEST_CASE("a thread is moved with its choice of CPUs intact", "[os][concurrent]") {
    const auto keeper = base::make_ref<ServiceKeeper>();
    REQUIRE(keeper->task.post_after(1h) == 0);
    const std::vector<int> allowed = own_cpus();
    const bool is_pinned = GENERATE(false, true);
    const bool can_move = !is_pinned && guest::is_known_unfiltered() &&
                          !reactor::cpu_is_rationed() &&
                          allowed == members_of(reactor::online_cpus()) &&
                          members_of(reactor::cpus_in_package_of(allowed[0])).size() > 1;
    int moves = 0;
    int changed_sets = 0;
    std::thread([&] {
        cpu_set_t first{};
        CPU_SET(allowed[0], &first);
        if (is_pinned) sched_setaffinity(0, sizeof first, &first);
        const std::vector<int> chosen = own_cpus();
        for (int tries = 0; tries < (can_move ? 20'000 : 100) && moves < 100; ++tries) {
            const int before = sched_getcpu();
            reactor::leave_this_cpu(base::never);
            moves += sched_getcpu() != before ? 1 : 0;
            changed_sets += own_cpus() != chosen ? 1 : 0;
        }
    }).join();
    keeper->task.cancel();
    CHECK(changed_sets == 0);
    if (can_move || is_pinned) {
        CHECK(moves == (can_move ? 100 : 0));
    } else {
        WARN("no move is tested: it needs every CPU, two in a package, and no filter or quota");
    }
}
