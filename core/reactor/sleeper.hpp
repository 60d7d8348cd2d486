// How a program thread sleeps until a lane, a kernel descriptor or a signal needs it.
#pragma once

#include <poll.h>
#include <sys/epoll.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <span>

#include "core/base/clock.hpp"
#include "core/base/ref.hpp"

namespace rs::reactor {

class BellSet;
struct Waker;

// A word in memory that another process shares, as it was before the waiter's last look. Whoever
// changes it by wake() ends the sleep.
class SharedFutex {
public:
    SharedFutex() = default;
    // `memory` keeps the word mapped.
    SharedFutex(std::atomic<std::uint32_t>& word, base::RefCounted& memory)
        : word_(&word), seen_(word), memory_(&memory) {}

    explicit operator bool() const { return word_ != nullptr; }
    static void wake(std::atomic<std::uint32_t>& word);

private:
    friend class Sleeper;

    std::atomic<std::uint32_t>* word_ = nullptr;
    std::uint32_t seen_ = 0;
    base::Ref<base::RefCounted> memory_;
};

// Lives for one call, inside a Critical section. The order is: prepare(), make it known to those
// who would wake() it, check the condition once more, sleep().
class Sleeper {
public:
    // sleep() needs this many spare entries after the caller's.
    static constexpr nfds_t spare_entries = 3;

    explicit Sleeper(bool cancellable = true) : cancellable_(cancellable) {}
    ~Sleeper();
    Sleeper(const Sleeper&) = delete;
    Sleeper& operator=(const Sleeper&) = delete;

    void prepare() { state_.store(prepared); }
    // From any thread. Stop the callers before destroying the sleeper.
    void wake();

    // Call with no lock held. It may return early. The result is how many of `fds` are ready, or
    // -errno; -EINTR means that a handler ran which we could not defer.
    int sleep(pollfd* fds, nfds_t count, base::Time deadline, const sigset_t* mask) {
        return sleep(fds, count, deadline, mask, nullptr, false);
    }
    // The same, and it answers `bells`. With `all_by_bell`, other news is rare, and is left to the
    // service thread.
    int sleep(pollfd* fds, nfds_t count, base::Time deadline, const sigset_t* mask, BellSet* bells,
              bool all_by_bell);
    // The same after BellSet::enter(), for that one epoll set. It does not look at the inbox.
    int sleep_among(BellSet& bells, base::Time deadline, const sigset_t* mask);
    // Whether that can keep to this deadline.
    static bool can_sleep_among_bells(base::Time deadline);
    // The same for the kernel alone: it takes no descriptor of ours, and wake() does not end it.
    int sleep_in_kernel(pollfd* fds, nfds_t count, base::Time deadline, const sigset_t* mask);
    // The same for an epoll set, which it keeps hold of. Returns as epoll_wait does.
    int sleep_in_set(int set, std::span<epoll_event> events, base::Time deadline,
                     const sigset_t* mask);
    // The same with nothing else to wait for, when a Watch::Queue::bell is what will end it. It
    // takes one system call in place of four. Other news comes by way of the service thread.
    void sleep_for_bell();
    // The same when a peer will end it.
    void sleep_on(const SharedFutex& futex, base::Time deadline);
    // Between sleeps, once nobody can wake() it. The descriptor keeps the service from ending.
    void return_waker();
    // False if there was a reason to be awake before it had asked the kernel.
    [[nodiscard]] bool has_slept() const { return has_slept_; }

private:
    enum State : std::uint32_t { awake, prepared, in_futex, in_shared_futex, in_poll, at_bells };

    bool begin(State state, base::Time deadline, const sigset_t* mask);
    void sleep_in_futex(base::Time deadline);
    int sleep_in_epoll(int epoll, const Waker& waker, std::span<epoll_event> events,
                       base::Time deadline, const sigset_t* mask);
    int sleep_in_poll(pollfd* fds, nfds_t count, base::Time deadline, const sigset_t* mask);
    long call(long number, long a, long b, long c, long d, long e, long f = 0) const;

    std::atomic<std::uint32_t> state_{awake};
    Waker* waker_ = nullptr;
    const Waker* bell_waker_ = nullptr;
    SharedFutex futex_;  // kept for a wake() that is under way
    bool cancellable_;
    bool has_slept_ = false;
};

}  // namespace rs::reactor
