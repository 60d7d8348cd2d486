#include "core/reactor/spinner.hpp"

#include <sched.h>

#include <utility>

#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/settings.hpp"
#include "core/reactor/cpu_quota.hpp"
#include "core/reactor/parting.hpp"

namespace rs::reactor {
namespace {

constexpr unsigned rounds_per_clock_read = 4;
constexpr unsigned most_halvings = 8;

struct Habits {
    unsigned spin_halvings;
    unsigned idle_halvings;
    WaitScore score;
    PartingPace parting;
    base::Time turn_began;  // when it last yielded or slept
    base::Duration patience;
    unsigned streak;
    base::Time last_pump;
    base::Time policy_known_until;
    bool is_real_time;
};

constinit thread_local Habits habits __attribute__((tls_model("initial-exec"))){};

constinit YieldRecord own_record;
constinit std::atomic<YieldRecord*> record{&own_record};
constinit std::atomic<base::Duration> quickest_yield{tuning::slowest_empty_yield};

base::Duration full_budget(base::Duration patience) {
    const std::optional<std::uint32_t> chosen = guest::settings().tunables.polling_time_us;
    if (chosen) return std::chrono::microseconds(*chosen);
    return cpu_is_rationed() ? base::Duration::zero() : std::max(tuning::idle_spin, patience);
}

// For how long a waiter may keep a CPU that others want. An operator's choice holds there too.
base::Duration contended_budget() {
    const std::optional<std::uint32_t> chosen = guest::settings().tunables.polling_time_us;
    return chosen ? base::Duration::max() : tuning::longest_spin;
}

// Such a thread's spin or yield lets no ordinary one run, and counts towards RLIMIT_RTTIME.
bool is_real_time(base::Time time) {
    if (BOOST_UNLIKELY(time >= habits.policy_known_until)) {
        const long policy = sys::call(SYS_sched_getscheduler, 0) & ~SCHED_RESET_ON_FORK;
        habits.is_real_time =
            policy == SCHED_FIFO || policy == SCHED_RR || policy == SCHED_DEADLINE;
        habits.policy_known_until = time + tuning::policy_interval;
    }
    return habits.is_real_time;
}

}  // namespace

void keep_yields_in(YieldRecord& shared) {
    record = &shared;
}

bool Spinner::again(base::Time deadline, Prospect prospect) {
    if (stage_ == Stage::over || prospect == Prospect::none) return false;
    patience_ = std::exchange(habits.patience, base::Duration::zero());
    if (rounds_++ % rounds_per_clock_read == 0 && stage_ != Stage::yielding) {
        recently_ = base::now();
        if (stage_ == Stage::fresh) {
            start_ = recently_;
            stage_ = first_stage(deadline, prospect);
        } else if (stage_ == Stage::spinning_on) {
            if (recently_ - start_ >= budget()) stage_ = Stage::over;
        } else if (recently_ - start_ >= tuning::longest_spin / (1 << habits.spin_halvings)) {
            if (tuning::longest_spin / (2 << habits.spin_halvings) >= tuning::shortest_spin)
                ++habits.spin_halvings;
            stage_ = stop_spinning(prospect);
        }
    }
    if (recently_ >= deadline) stage_ = Stage::over;
    if (stage_ == Stage::over) return false;
    if (stage_ == Stage::yielding) {
        stage_ = yield();
    } else {
        base::cpu_relax();
    }
    return true;
}

Spinner::Stage Spinner::first_stage(base::Time deadline, Prospect prospect) {
    const std::optional<std::uint32_t> chosen = guest::settings().tunables.polling_time_us;
    // Even one yield is a spin, if it finds nothing to run and the peer answers meanwhile.
    if (chosen
            ? *chosen == 0
            : (prospect == Prospect::other_cpu && cpu_is_rationed()) || is_real_time(recently_)) {
        return Stage::over;
    }
    habits.parting.wait_begins(recently_);
    shares_cpu_ = prospect != Prospect::other_cpu;
    if (prospect == Prospect::quick_on_same_cpu && habits.parting.is_due(recently_)) {
        leave_this_cpu(deadline);
        start_ = habits.turn_began = recently_ = base::now();
        return Stage::spinning;
    }
    const bool has_turn = recently_ - habits.turn_began < tuning::longest_turn;
    return has_turn && may_spin(prospect) ? Stage::spinning : stop_spinning(prospect);
}

bool Spinner::may_spin(Prospect prospect) const {
    return prospect == Prospect::other_cpu && patience_ == base::Duration::zero() &&
           budget() != base::Duration::zero();
}

BOOST_NOINLINE Spinner::Stage Spinner::stop_spinning(Prospect prospect) {
    // First, since every wait counts towards the end of its ban.
    const bool may_yield = record.load(std::memory_order_relaxed)->allowance.allows(recently_);
    if (!habits.score.allows(recently_)) return Stage::over;
    if (may_yield) return Stage::yielding;
    return may_spin(prospect) ? Stage::spinning_on : Stage::over;
}

BOOST_NOINLINE Spinner::Stage Spinner::yield() {
    auto& [allowance, cpus] = *record.load(std::memory_order_relaxed);
    std::atomic<base::Time>& last_yield =
        cpus[static_cast<unsigned>(sched_getcpu()) % std::size(cpus)].last_yield;
    const base::Time before = base::now();
    last_yield.store(before, std::memory_order_relaxed);
    sys::call(SYS_sched_yield);
    habits.turn_began = recently_ = base::now();
    const base::Duration took = recently_ - before;

    const base::Duration quickest = quickest_yield.load(std::memory_order_relaxed);
    if (took < quickest) quickest_yield.store(took, std::memory_order_relaxed);
    if (took < std::max(tuning::shortest_switch, 3 * quickest)) {
        // It ran nothing else, though a thread of another scheduling group may be waiting to.
        found_nobody_ = true;
        const base::Duration most =
            cpu_is_wanted() ? std::min(budget(), contended_budget()) : budget();
        return recently_ - start_ - given_away_ < most ? Stage::yielding : Stage::over;
    }

    if (recently_ - last_yield.load(std::memory_order_relaxed) >
        std::max(tuning::lost_slice, patience_)) {
        allowance.lost(before, recently_);
        return Stage::over;
    }
    allowance.kept();
    // A soft device's threads take many turns over one message.
    if (patience_ != base::Duration::zero())
        return recently_ - start_ < budget() ? Stage::yielding : Stage::over;
    given_away_ += took;
    return ++switches_ < tuning::most_useful_yields ? Stage::yielding : Stage::over;
}

base::Duration Spinner::budget() const {
    if (habits.idle_halvings == most_halvings) return base::Duration::zero();
    return full_budget(patience_) / (1 << habits.idle_halvings);
}

bool Spinner::is_quick() {
    return habits.parting.is_quick();
}

bool Spinner::only_sleeps(base::Time time) {
    return !habits.score.allows(time) && !is_quick() &&
           !record.load(std::memory_order_relaxed)->allowance.counts_waits();
}

void Spinner::awaits_kernel_threads(base::Duration patience) {
    habits.patience = patience;
}

bool Spinner::let_kernel_threads_run() {
    if (BOOST_LIKELY(habits.patience == base::Duration::zero())) return false;
    Spinner once;
    once.patience_ = std::exchange(habits.patience, base::Duration::zero());
    if (!record.load(std::memory_order_relaxed)->allowance.allows(base::now())) return false;
    once.yield();
    return true;
}

Spinner::~Spinner() {
    if (stage_ == Stage::fresh) return;
    // Yields that found nothing to run were a spin too, and a slower one.
    if (stage_ == Stage::spinning ||
        (stage_ == Stage::yielding && switches_ == 0 && recently_ - start_ < tuning::longest_spin))
        habits.spin_halvings = 0;
    if (stage_ == Stage::over) habits.turn_began = recently_ = base::now();
    habits.parting.wait_ends(recently_, stage_ == Stage::over);
    if (shares_cpu_) {
        habits.parting.waited_together(recently_ - start_);
    } else {
        habits.parting.waited_apart(stage_ == Stage::spinning || stage_ == Stage::spinning_on);
    }
    const bool was_long = stage_ == Stage::over && recently_ - start_ >= full_budget(patience_);
    if (!was_long) {
        if (switches_ == 0) habits.idle_halvings = 0;
    } else if (habits.idle_halvings < most_halvings) {
        ++habits.idle_halvings;
    }
    keep_score(was_long);
}

void Spinner::keep_score(bool was_long) const {
    if (stage_ == Stage::over) {
        if ((found_nobody_ && cpu_is_wanted()) || (was_long && switches_ != 0))
            habits.score.wasted(recently_);
    } else if (stage_ == Stage::spinning_on && recently_ - start_ > contended_budget()) {
        // Such a spin is worth it only as the way back to short ones.
        habits.score.wasted(recently_);
    } else {
        habits.score.paid();
    }
}

bool InboxPace::busy() {
    return habits.streak >= tuning::busy_streak;
}

bool InboxPace::due(base::Time time) {
    if (time - habits.last_pump < tuning::inbox_interval) return false;
    habits.last_pump = time;
    return true;
}

void InboxPace::end_streak() {
    habits.streak = 0;
}

void InboxPace::lanes_answered() {
    if (habits.streak < tuning::busy_streak) ++habits.streak;
}

}  // namespace rs::reactor
