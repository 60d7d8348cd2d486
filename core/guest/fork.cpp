#include "core/guest/fork.hpp"

#include <link.h>

#include "core/base/futex.hpp"
#include "core/guest/fd.hpp"

namespace rs::guest {

constinit std::atomic<std::uint32_t> fork_epoch{1};

void build_once(std::atomic<std::uint32_t>& epoch, void* storage, void (*construct)(void*)) {
    const Critical critical;
    const std::uint32_t current = fork_epoch.load();
    const std::uint32_t building = ~current;
    for (std::uint32_t seen = epoch.load(); seen != current; seen = epoch.load()) {
        if (seen == building) {
            base::nap(std::chrono::microseconds(20));
        } else if (epoch.compare_exchange_strong(seen, building)) {
            construct(storage);
            epoch.store(current);
        }
    }
}

namespace {

constinit std::atomic<std::uint32_t> fork_steps{0};  // odd during a fork
constinit bool loader_interrupted = false;

}  // namespace

std::uint32_t fork_mark() {
    return fork_steps;
}

bool no_fork_since(std::uint32_t mark) {
    return mark % 2 == 0 && mark == fork_steps;
}

bool loader_was_interrupted() {
    return loader_interrupted;
}

// With these held, the child knows every internal descriptor that it has inherited.
void before_fork() {
    descriptor_creation_mutex().lock();
    descriptor_registry_mutex().lock();
    ++fork_steps;
}

void after_fork_in_parent() {
    ++fork_steps;
    descriptor_registry_mutex().unlock();
    descriptor_creation_mutex().unlock();
}

void after_fork_in_child() {
    fork_epoch.fetch_add(1);
    loader_interrupted = _r_debug.r_state != r_debug::RT_CONSISTENT;
    forget_parent_process();
    close_internal_in_child();
    after_fork_in_parent();
}

}  // namespace rs::guest
