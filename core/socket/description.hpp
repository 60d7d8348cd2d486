#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/base/ref.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/fork.hpp"
#include "core/socket/sharing.hpp"
#include "core/status/reason.hpp"

namespace rs {

// What stands behind one or more of the program's descriptors: a socket, epoll set or io_uring.
class Description : public base::RefCounted {
public:
    enum class Kind : std::uint8_t { socket, epoll, ring };

    // The memory is only ever reused for another Description, so a look-up that races with the
    // last close may still try_retain() it.
    static void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept;
    static void operator delete(void* memory, std::size_t size) noexcept;

    [[nodiscard]] Kind kind() const { return kind_; }
    // A descriptor for it, for system calls made under the lock.
    [[nodiscard]] int fd() const {
        return BOOST_UNLIKELY(!!held_) ? held_.get() : fd_.load(std::memory_order_relaxed);
    }
    guest::Mutex& mutex() { return mutex_; }

    // Hooks call this before anything else. In a forked child it has the process that owns the
    // lane return it.
    void use() {
        if (BOOST_UNLIKELY(used_in_ != guest::fork_epoch.load(std::memory_order_relaxed)))
            first_use();
    }
    // A vfork child may close or replace a socket's numbers, and the table goes on naming them. So
    // the parent notes how to know one that it has not used. If the child no longer has it, use()
    // leaves it unused.
    void prepare_for_vfork();
    // Calls forget_parent() if that is due. Unlike use(), it does not disturb the parent.
    void adopt();
    // False in a forked child that has not touched it.
    [[nodiscard]] bool adopted() const { return adopted_in_ == guest::fork_epoch; }
    // Whether this process has called use().
    [[nodiscard]] bool used() const { return used_in_ == guest::fork_epoch; }

    // Called with no lock held, when the descriptor is about to leave our sight: go back to the
    // kernel for good, and wait until that is done. False if it cannot work without us.
    virtual bool leave(status::Reason reason) = 0;

    // Starts going back to the kernel, if it can, and may come back later. With no lock held, on
    // any thread; it does not wait. Reason::shared_by_fork means that a Share::claim is contested.
    virtual void evict(status::Reason /*reason*/) {}

    // For the descriptor table.
    void add_descriptor() { descriptors_.fetch_add(1); }
    [[nodiscard]] bool has_copies() const { return descriptors_ > 1; }
    // Returns how many are left.
    unsigned drop_descriptor() { return descriptors_.fetch_sub(1) - 1; }
    // fd() is about to be closed, and `other` stays open.
    virtual void switch_descriptor(int other) = 0;
    // The last descriptor is about to be closed.
    virtual void close() = 0;
    // In a forked child, in place of close(), if it has not been adopted.
    virtual void discard_inherited() {}
    // In a forked child that has not used it: gives up address space until then.
    virtual void fold_inherited() {}
    // Whether a fork has happened since it was made, or it has been given away.
    [[nodiscard]] bool may_have_other_holders() const {
        return given_away_ || forked_since_birth();
    }
    [[nodiscard]] bool forked_since_birth() const { return fork_count() != forks_at_birth_; }
    void note_given_away() { given_away_ = true; }
    void note_regained() { given_away_ = false; }
    Share& share() { return share_; }
    // Called for each Description before a process's first fork.
    void prepare_for_fork();
    // Whether it has claimed its Share, and another process now uses it. With no lock held.
    bool contested();
    // At exit: this process no longer counts as a user.
    void quit();

protected:
    Description(Kind kind, int fd);

    // In a forked child, before its first use: abandon what belongs to the parent. The lock is
    // free, but another thread may have been half way through any change.
    virtual void forget_parent() = 0;
    // At this process's first use, with no lock held: has any other that owns a lane return it.
    virtual void meet_owner() { await_owner(); }
    Share::Owner await_owner();
    void set_fd(int fd) { fd_.store(fd, std::memory_order_relaxed); }
    // Once open, it stands in for the program's descriptor as fd().
    guest::Fd& held() { return held_; }

private:
    void first_use();
    bool find_true_number();

    Kind kind_;
    std::atomic<bool> given_away_{false};
    guest::Mutex mutex_;
    std::atomic<int> fd_;
    guest::Fd held_;
    std::atomic<unsigned> descriptors_{0};
    std::atomic<std::uint32_t> adopted_in_;
    std::atomic<std::uint32_t> used_in_{0};
    const std::uint32_t forks_at_birth_;
    std::atomic<std::uint32_t> inode_{0};  // see prepare_for_vfork()
    Share share_;
};

// The lowest of the program's descriptors for `description` that is at least `from`, or -1. The
// descriptor table sets it.
using FindDescriptor = int(const Description& description, int from);
inline constinit FindDescriptor* next_descriptor = nullptr;

}  // namespace rs
