#include "core/reactor/parting.hpp"

#include <cstring>

#include "core/base/futex.hpp"
#include "core/base/sys.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/fork.hpp"
#include "core/reactor/cpu_list.hpp"
#include "core/reactor/cpu_quota.hpp"
#include "core/reactor/service.hpp"

namespace rs::reactor {
namespace {

bool has_affinity(int thread, const cpu_set_t& cpus) {
    cpu_set_t found{};
    return sys::call(SYS_sched_getaffinity, thread, sizeof found, &found) > 0 &&
           CPU_EQUAL(&found, &cpus);
}

bool set_affinity(int thread, const cpu_set_t& cpus) {
    return sys::call(SYS_sched_setaffinity, thread, sizeof cpus, &cpus) == 0;
}

// The kernel moves a thread only if its CPU is forbidden. The thread could forbid that itself, but
// would then keep the narrower set until its turn came on the new CPU, and not for microseconds.
class Mover : public base::RefCounted {
public:
    void be_moved(base::Time deadline) {
        {
            const guest::Lock lock(mutex_);
            if (thread_ != 0) return;
            thread_ = sys::call_int(SYS_gettid);
            cpu_ = sched_getcpu();
            woken_ = 0;
            task_.post();
        }
        const timespec left = base::time_left(deadline);
        base::futex_wait(&woken_, 0, &left);
        // So none of the program's code runs under the narrower set.
        const guest::Lock lock(mutex_);
        thread_ = 0;
        task_.cancel();
    }

private:
    void move() {
        const cpu_set_t online = online_cpus();
        const guest::Lock lock(mutex_);
        if (thread_ == 0) return;
        cpu_set_t others = cpus_in_package_of(cpu_);
        CPU_AND(&others, &others, &online);
        CPU_CLR(cpu_, &others);
        // Whoever has chosen the thread's CPUs, before or meanwhile, keeps that choice.
        const bool narrowed = has_affinity(thread_, online) && set_affinity(thread_, others);
        woken_ = 1;
        base::futex_wake(&woken_);
        if (!narrowed || !has_affinity(thread_, others)) return;
        // The kernel remembers the set, and a later cpuset or CPU must not be cut down by it.
        cpu_set_t all;
        std::memset(&all, 0xff, sizeof all);
        set_affinity(thread_, all);
    }

    guest::Mutex mutex_;
    int thread_ = 0;
    int cpu_ = 0;
    std::atomic<std::uint32_t> woken_{0};
    Task task_{*this, [this] { move(); }, Task::Kind::passenger};
};

constinit guest::PerProcess<Mover> mover;

}  // namespace

void leave_this_cpu(base::Time deadline) {
    // Filters that are fit for lanes, such as Redis's under systemd, kill for sched_setaffinity.
    if (!guest::is_known_unfiltered() || cpu_is_rationed()) return;
    mover->be_moved(std::min(deadline, base::now() + tuning::longest_parting));
}

}  // namespace rs::reactor
