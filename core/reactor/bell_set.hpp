// How other processes wake the very thread that waits in poll or on an epoll set.
#pragma once

#include <sys/epoll.h>

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "core/base/list.hpp"
#include "core/base/ref.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/fd.hpp"
#include "core/reactor/waker.hpp"

namespace rs::reactor {

// One peer's way to one waiter: a word that they share, and a socket for when the waiter is not
// looking at the word. Peers share no bell, so none can take or block another's wake-up.
class Bell : public base::RefCounted, public base::ListNode<Bell> {
public:
    // The peer swaps in `rung`, and shuts its end down if the word was `unwatched`. Linux makes an
    // edge of each such call, which cannot block, takes no memory and leaves nothing to read.
    enum State : std::uint32_t { watched, rung, unwatched };

    // Wakes the sockets that it was rung for. Called with no lock held.
    virtual void answer() = 0;

protected:
    explicit Bell(std::atomic<std::uint32_t>& state) : state_(state) { state_ = unwatched; }

    guest::Fd socket_;

private:
    friend class BellSet;

    std::atomic<std::uint32_t>& state_;
    // Guarded by the set's lock.
    std::uint32_t index_ = 0;
    unsigned idle_looks_ = 0;
};

// One waiter's bells. Those that have rung lately are hot: the waiter looks at their words, and
// ringing them takes no system call. It has a descriptor only while it has bells.
class BellSet final : public base::RefCounted {
public:
    // These four may be called under any lock. add() returns 0 or -errno.
    int add(Bell& bell);
    // The bell's socket must be closed next.
    void remove(Bell& bell);
    // The waiter is gone for good, and its bells may join other sets.
    void close();
    [[nodiscard]] bool closed() const { return closed_; }

    // The waiter calls these three with no lock held.
    // Answers the hot bells, and with `thorough` all others too.
    void listen(bool thorough) {
        if (thorough && count_ != hot_count_) count_ > tuning::few_bells ? hear() : warm_all();
        if (hot_count_.load(std::memory_order_relaxed) != 0) answer_hot(false);
    }
    // The same once fd() has been readable.
    void answer() {
        hear();
        listen(false);
    }
    // Answers them too, and has every later ring make fd() readable.
    void rest() {
        if (hot_count_ != 0) answer_hot(true);
    }
    // Has the next of those look at every bell.
    void warm_all();
    // -1 if there is no bell.
    [[nodiscard]] int fd() const { return epoll_.get(); }

    // To sleep in fd() itself costs much less than a ppoll on it, but the program's epoll set must
    // then be nested there. The kernel is slow to add to a nested set, and may refuse, so that is
    // only for one that has stopped growing.
    //
    // One waiter at a time calls this. If it is true, the waiter may sleep in fd() until waker() is
    // rung, and must call leave() once nobody can be ringing it.
    bool enter(int set);
    void leave();
    [[nodiscard]] const Waker& waker() const { return waker_; }
    // Takes what that sleep returned. True if the program's set is ready.
    bool answer(std::span<const epoll_event> events);
    // Under any lock, before the program's set gets a new member or a new number.
    void unnest();

private:
    void hear();
    // Under the lock.
    bool nest(int set);
    void close_if_unused();
    void warm_rung(std::span<const epoll_event> events, bool drains_waker);
    void warm(Bell& bell);
    void answer_hot(bool rest);
    void cool(Bell& bell);

    guest::Mutex mutex_;  // only the locks of fd.hpp are taken inside it
    guest::Fd epoll_;
    std::vector<Bell*> bells_;  // by index, with gaps
    std::atomic<unsigned> count_{0};
    base::List<Bell, Bell> hot_;
    std::atomic<unsigned> hot_count_{0};
    std::atomic<bool> closed_{false};
    Waker waker_;
    int nested_ = -1;
    unsigned entered_ = 0;
    std::uint64_t sleeps_ = 0;  // since the program's set last grew
    std::uint64_t sleeps_to_nest_ = tuning::sleeps_to_nest;
};

}  // namespace rs::reactor
