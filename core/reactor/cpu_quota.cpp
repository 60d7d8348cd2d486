#include "core/reactor/cpu_quota.hpp"

#include <atomic>
#include <cmath>

#include "core/base/tuning.hpp"
#include "core/guest/cgroups.hpp"
#include "core/reactor/cpu_list.hpp"

namespace rs::reactor {
namespace {

constinit std::atomic<bool> rationed{false};

// Not the affinity mask: other processes in the group may have other CPUs.
bool machine_has_more_than(double quota) {
    const cpu_set_t cpus = online_cpus();
    return CPU_COUNT(&cpus) == 0 || CPU_COUNT(&cpus) > quota;
}

}  // namespace

bool cpu_is_rationed() {
    return rationed.load(std::memory_order_relaxed);
}

void review_cpu_quota() {
    static constinit base::Time next_review{};
    const base::Time time = base::now();
    if (time < next_review) return;
    next_review = time + tuning::quota_interval;
    const double quota = guest::Cgroups().cpu_quota();
    rationed = !std::isinf(quota) && machine_has_more_than(quota);
}

}  // namespace rs::reactor
