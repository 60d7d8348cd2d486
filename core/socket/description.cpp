#include "core/socket/description.hpp"

#include <sys/stat.h>

#include "core/guest/heap.hpp"

namespace rs {
namespace {

struct Adoption {
    guest::Mutex mutex;
};

constinit guest::PerProcess<Adoption> adoption;

// 0 unless it is a socket. By libc's call, which any seccomp filter must allow the loader.
std::uint32_t inode_of(int fd) {
    struct stat status {};
    return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode)
               ? static_cast<std::uint32_t>(status.st_ino)
               : 0;
}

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

void Description::prepare_for_vfork() {
    if (kind_ == Kind::socket && forked_since_birth() && !used() && inode_ == 0)
        inode_ = inode_of(fd_);
}

bool Description::find_true_number() {
    int fd = next_descriptor(*this, 0);
    while (fd >= 0 && inode_of(fd) != inode_) fd = next_descriptor(*this, fd + 1);
    if (fd >= 0 && fd != fd_) switch_descriptor(fd);
    return fd >= 0;
}

[[gnu::hot]] void Description::first_use() {
    if (BOOST_UNLIKELY(inode_ != 0) && guest::in_vfork_child() && !find_true_number()) return;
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

void Description::prepare_for_fork() {
    const guest::Lock lock(mutex_);
    share_.backfill();
}

bool Description::contested() {
    if (!used()) return false;
    const guest::Lock lock(mutex_);
    return share_.claimed() && share_.contested();
}

[[gnu::hot]] void Description::quit() {
    if (!used()) return;
    const guest::Lock lock(mutex_);
    share_.quit();
}

}  // namespace rs
