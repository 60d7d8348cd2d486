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

constinit std::atomic<std::uint32_t> forks_begun{0};
constinit bool loader_interrupted = false;

}  // namespace

std::uint32_t fork_mark() {
    const std::uint32_t begun = forks_begun;
    return fork_is_under_way() ? begun - 1 : begun;
}

bool no_fork_since(std::uint32_t mark) {
    return mark == forks_begun;
}

bool loader_was_interrupted() {
    return loader_interrupted;
}

[[gnu::hot]] void before_fork() {
    begin_fork();
    ++forks_begun;
    this_thread.is_forking = true;
}

[[gnu::hot]] void after_fork_in_parent() {
    this_thread.is_forking = false;
    end_fork();
}

[[gnu::hot]] void after_fork_in_child() {
    const Critical critical;
    fork_epoch.fetch_add(1);
    loader_interrupted = _r_debug.r_state != r_debug::RT_CONSISTENT;
    forget_parent_process();
    close_internal_in_child();
    this_thread.is_forking = false;
}

}  // namespace rs::guest
