#include "core/socket/description.hpp"

#include "core/guest/heap.hpp"

namespace rs {
namespace {

struct Adoption {
    guest::Mutex mutex;
};

constinit guest::PerProcess<Adoption> adoption;

}  // namespace

[[gnu::hot]] void* Description::operator new(std::size_t size,
                                             const std::nothrow_t& /*tag*/) noexcept {
    return guest::allocate_stable(size);
}

[[gnu::hot]] void Description::operator delete(void* memory, std::size_t size) noexcept {
    guest::deallocate_stable(memory, size);
}

Description::Description(Kind kind, int fd)
    : kind_(kind), fd_(fd), adopted_in_(guest::fork_epoch.load()), forks_at_birth_(fork_count()) {
    share_.assign();
}

[[gnu::hot]] void Description::adopt() {
    if (adopted()) return;
    const guest::Lock lock(adoption->mutex);
    if (adopted()) return;
    mutex_.reset();
    share_.forget();
    held_.reset();
    forget_parent();
    adopted_in_ = guest::fork_epoch.load();
}

[[gnu::hot]] void Description::first_use() {
    adopt();
    {
        const guest::Lock lock(mutex_);
        share_.join();
    }
    meet_owner();
    used_in_ = guest::fork_epoch.load();
}

// An owner that is stopped returns its lanes when it continues. Nothing is lost by going on.
[[gnu::hot]] Share::Owner Description::await_owner() {
    if (BOOST_LIKELY(!share_.has_owner())) return Share::Owner::none;
    return share_.await_owner(base::now() + std::chrono::milliseconds(500));
}

bool Description::may_have_other_holders() const {
    return fork_count() != forks_at_birth_;
}

void Description::prepare_for_fork() {
    const guest::Lock lock(mutex_);
    share_.backfill();
}

bool Description::contested() {
    if (!used()) return false;
    const guest::Lock lock(mutex_);
    return share_.claimed() && share_.contested();
}

void Description::quit() {
    if (!used()) return;
    const guest::Lock lock(mutex_);
    share_.quit();
}

}  // namespace rs
