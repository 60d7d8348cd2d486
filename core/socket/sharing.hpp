// Which of the processes that hold a socket through fork actually use it.
//
// Processes related by fork share a table of words. A socket's word counts the processes that
// have used it, and names the one, if any, that has put it on a lane. A second user knocks on
// that owner's door and waits until the lane has been returned.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/status/reason.hpp"

namespace rs {

class Share {
public:
    enum class Outcome : std::uint8_t { intact, owner_died_with_bytes };

    // Takes a word, if this process has ever forked or been forked.
    void assign();
    // Counts this process as a user.
    void join();
    // Waits until no other process is the owner. Call with no lock held.
    Outcome await_owner();
    // Undoes join(), at close and exit.
    void quit();
    // In a forked child: the parent's join and claim are not ours.
    void forget();

    // Becomes the owner, unless another process is a user. The socket's evict() is called when one
    // appears. `lossy` says that the stream is broken if this process dies as the owner.
    // Returns Reason::none, or why not. Call under the socket's lock.
    status::Reason claim(bool lossy);
    void release();
    [[nodiscard]] bool claimed() const { return claimed_; }
    // Whether another process is a user.
    [[nodiscard]] bool contested() const;
    // Before the first fork: enters in the new table what has happened so far.
    void backfill();

private:
    std::atomic<std::uint64_t>* word_ = nullptr;
    bool joined_ = false;
    bool claimed_ = false;
    bool lossy_ = false;
};

// How many forks this process and its ancestors have made.
std::uint32_t fork_count();
// Counts a fork. True if it is the first, and every Share must now be backfilled.
bool note_fork();
// `handler` runs on the service thread when another process knocks.
void set_knock_handler(void (*handler)());

}  // namespace rs
