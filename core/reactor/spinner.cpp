#include "core/reactor/spinner.hpp"

#include <utility>

#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/guest/mutex.hpp"
#include "core/guest/settings.hpp"
#include "core/reactor/yield_allowance.hpp"
#include "core/status/log.hpp"

namespace rs::reactor {
namespace {

using namespace std::chrono_literals;

constexpr base::Duration default_budget = 50us;
constexpr unsigned rounds_per_clock_read = 8;
constexpr unsigned most_halvings = 8;
constexpr unsigned busy_streak = 16;
constexpr base::Duration kernel_interval = 40us;

struct Habits {
    unsigned halvings;
    unsigned streak;
    base::Time last_look;
    base::Time last_pump;
    base::Duration patience;
    YieldAllowance yields;
};

constinit thread_local Habits habits __attribute__((tls_model("initial-exec"))){};

base::Duration full_budget(base::Duration patience) {
    const std::optional<std::uint32_t> chosen = guest::settings().tunables.polling_time_us;
    return chosen ? std::chrono::microseconds(*chosen) : std::max(default_budget, patience);
}

}  // namespace

bool Spinner::again(base::Time deadline) {
    if (exhausted_) return false;
    patience_ = std::exchange(habits.patience, base::Duration::zero());
    const bool yields = patience_ != base::Duration::zero();
    if (rounds_++ % rounds_per_clock_read == 0 || yields) {
        recently_ = base::now();
        if (rounds_ == 1) start_ = recently_;
        exhausted_ = habits.halvings == most_halvings || recently_ >= deadline ||
                     recently_ - start_ >= full_budget(patience_) / (1 << habits.halvings);
    }
    if (BOOST_UNLIKELY(yields)) {
        yield();
    } else {
        base::cpu_relax();
    }
    return !exhausted_;
}

BOOST_NOINLINE void Spinner::yield() {
    exhausted_ = exhausted_ || !habits.yields.allows(recently_);
    if (exhausted_) return;
    sys::call(SYS_sched_yield);
    const base::Time before = std::exchange(recently_, base::now());
    if (recently_ - before > std::max(default_budget, patience_)) {
        habits.yields.lost(recently_ - before, recently_);
    }
}

void Spinner::awaits_kernel_threads(base::Duration patience) {
    habits.patience = patience;
}

Spinner::~Spinner() {
    if (rounds_ == 0) return;
    if (!exhausted_ || base::now() - start_ < full_budget(patience_)) {
        habits.halvings = 0;
    } else if (habits.halvings < most_halvings) {
        ++habits.halvings;
    }
}

bool KernelPace::busy() {
    return habits.streak >= busy_streak;
}

bool KernelPace::due(base::Time time) {
    return time - habits.last_look >= kernel_interval;
}

void KernelPace::looked(bool found_something) {
    habits.last_look = base::now();
    if (found_something) habits.streak = 0;
}

bool KernelPace::inbox_due() {
    const base::Time time = base::now();
    if (time - habits.last_pump < kernel_interval) return false;
    habits.last_pump = time;
    return true;
}

void KernelPace::lanes_answered() {
    if (habits.streak < busy_streak) ++habits.streak;
}

}  // namespace rs::reactor
