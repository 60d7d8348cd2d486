#include "core/os/fork.hpp"

#include "core/os/fd.hpp"
#include "core/os/futex.hpp"

namespace rs::os {
namespace {

constinit std::atomic<pid_t> cached_process_id{0};

}  // namespace

constinit std::atomic<std::uint32_t> fork_epoch{1};

void build_once(std::atomic<std::uint32_t>& epoch, void* storage, void (*construct)(void*)) {
    const Critical critical;
    const std::uint32_t current = fork_epoch.load();
    const std::uint32_t building = ~current;
    for (std::uint32_t seen = epoch.load(); seen != current; seen = epoch.load()) {
        if (seen == building) {
            nap(std::chrono::microseconds(20));
        } else if (epoch.compare_exchange_strong(seen, building)) {
            construct(storage);
            epoch.store(current);
        }
    }
}

pid_t process_id() {
    pid_t id = cached_process_id.load(std::memory_order_relaxed);
    if (id == 0) {
        id = sys::call_int(SYS_getpid);
        cached_process_id.store(id, std::memory_order_relaxed);
    }
    return id;
}

// With these held, the child knows every internal descriptor that it has inherited.
void before_fork() {
    descriptor_creation_mutex().lock();
    descriptor_limit_mutex().lock();
}

void after_fork_in_parent() {
    descriptor_limit_mutex().unlock();
    descriptor_creation_mutex().unlock();
}

void after_fork_in_child() {
    fork_epoch.fetch_add(1);
    cached_process_id = 0;
    this_thread.may_be_vfork_child = false;
    close_internal_in_child();
    after_fork_in_parent();
}

}  // namespace rs::os
