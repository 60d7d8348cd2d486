// How other processes wake the very thread that waits in poll or on an epoll set.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/base/list.hpp"
#include "core/base/ref.hpp"
#include "core/guest/fd.hpp"

namespace rs::reactor {

// One peer's way to one waiter: a word that they share, and a socket for when the waiter is not
// looking at the word. Peers share no bell, so none can take or block another's wake-up.
class Bell : public base::RefCounted, public base::ListNode<Bell> {
public:
    // The peer swaps in `rung`, and sends a byte if the word was `unwatched`.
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
    unsigned unread_bytes_ = 0;  // at most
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
        if (thorough && count_ != hot_count_) find_rung();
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
    // -1 if there is no bell.
    [[nodiscard]] int fd() const { return epoll_.get(); }

private:
    void find_rung();
    void hear();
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
};

}  // namespace rs::reactor
