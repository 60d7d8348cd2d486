// The library's own descriptors.
//
// They are close-on-exec, sit at the top of the allowed range, are hidden from the program's close
// and close_range, move aside when the program dup2s over them, and are closed in a forked child.
// Because they can move, read the number afresh for each use.
#pragma once

#include <sys/resource.h>

#include <utility>

#include "core/base/list.hpp"
#include "core/guest/mutex.hpp"

namespace rs::guest {

// Makes the descriptor in `number`, which rdma-core owns, an internal one, and updates `number`
// now and whenever it moves. Returns 0 or -errno; after an error the descriptor is as it was.
int hide_descriptor(int& number);
// Call just before its owner closes it.
void unhide_descriptor(int& number);

// Held from the creation of a descriptor until it is hidden, and by the program's dup2 and
// close_range, which could otherwise hit it while it has a low number.
// It begins when no fork is under way, so that a child knows each descriptor that it inherits.
class DescriptorCreation {
public:
    DescriptorCreation();
    // Its holder may be in a lingering close, or loading a library.
    static bool would_wait();

private:
    Lock lock_;
};

class Fd {
public:
    Fd() = default;
    Fd(Fd&& other) noexcept { *this = std::move(other); }
    Fd& operator=(Fd&& other) noexcept;
    ~Fd() { reset(); }

    // `create` returns a new descriptor or -errno. Returns 0 or -errno.
    template <typename Create>
    int open(Create create) {
        reset();
        const DescriptorCreation creation;
        return take(static_cast<int>(create()));
    }
    // Holds a duplicate of one of the program's descriptors. Returns 0 or -errno.
    int duplicate(int fd);
    void reset();

    [[nodiscard]] int get() const { return __atomic_load_n(&number_, __ATOMIC_RELAXED); }
    // Where get() finds it.
    [[nodiscard]] const int* number() const { return &number_; }
    explicit operator bool() const { return get() >= 0; }

private:
    int take(int created);

    int number_ = -1;
};

// One that stays open in forked children. It can be a static, so its owner must reset() it.
class HereditaryFd : public base::ListNode<> {
public:
    // Holds a duplicate of `fd`, if it is empty. Returns 0 or -errno.
    int duplicate(int fd);
    void reset();

    [[nodiscard]] int get() const { return __atomic_load_n(&number_, __ATOMIC_RELAXED); }
    explicit operator bool() const { return get() >= 0; }

private:
    friend void close_internal_in_child();

    int number_ = -1;
};

// For the hooks.
bool is_internal(int fd);
// The lowest internal descriptor that is at least `from`, or -1.
int next_internal(int from);
// Moves an internal descriptor to another number, leaving `fd` closed. Returns 0 or -errno.
int move_internal(int fd);
// `handler` is told of each move, while the old number is still open.
void on_move(void (*handler)(int from, int to));
// The soft one.
rlim_t descriptor_limit();
// Whether one of them takes a number that the program could have.
bool internal_within_limit();
// Whether the program's new descriptor is above one of them, or its next may be.
bool has_reached_internal(int fd);
// After those that could have made way for it. Any that are left there no longer count.
void keep_internal_above(int fd);
// Whether the program could soon have the number of this one, which is copied for a moment.
bool is_in_the_way(int fd);
// Held while one is placed, moved or closed.
Mutex& descriptor_registry_mutex();

// Around a fork, which holds no lock of ours: libc may wait there for a thread that needs one.
void begin_fork();
void end_fork();
// In place of end_fork().
void close_internal_in_child();
bool fork_is_under_way();

}  // namespace rs::guest
