// Which of the processes that hold a socket through fork actually use it.
//
// Processes related by fork share a table of words. A socket's word counts the processes that
// have used it, and names the one, if any, that has put it on a lane. A second user knocks on
// that owner's door, to have the lane returned.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/base/clock.hpp"
#include "core/socket/precedent.hpp"
#include "core/status/reason.hpp"

namespace rs {

class Share {
public:
    // What has become of another process's claim.
    enum class Owner : std::uint8_t { none, present, died, lost_bytes };

    // Takes a word, if this process has ever forked or been forked.
    void assign();
    // Counts this process as a user.
    void join();
    [[nodiscard]] bool has_owner() const;
    // Whether that is another than the one whose lane this process was forked with.
    [[nodiscard]] bool has_later_owner() const;
    [[nodiscard]] bool owner_is_lossy() const;
    // Knocks, and does not wait.
    Owner ask_owner();
    // Knocks until the owner is no longer present, or the deadline. Call with no lock held.
    Owner await_owner(base::Time deadline);
    // Keeps the other holders on the kernel too, also after this one has quit.
    void bar();
    // Whether it was barred. The caller must find out that the reason is over, or bar it again.
    bool unbar();
    // Undoes join(), at close and exit.
    void quit();
    // In a forked child: the parent's join and claim are not ours.
    void forget();

    // Becomes the owner, unless another process is a user. The socket's evict() is called when one
    // appears. `lossy` says that the stream is broken if this process dies as the owner.
    // Returns Reason::none, or why not. Call under the socket's lock.
    status::Reason claim(bool lossy);
    void release();
    // False if the claim cannot become lossy, because another holder has barred the socket.
    bool set_lossy(bool lossy);
    // Bars the socket, so as to go on without its owner, unless the claim is lossy.
    bool overtake_owner();
    [[nodiscard]] bool barred() const;
    // This process has returned the lane in the place of its owner, which may be stopped.
    void depose_owner();
    // Gives up the door. Until the next claim or release, the owner seems to have died.
    void withdraw();
    [[nodiscard]] bool withdrawn() const { return withdrawn_; }
    // Ends the claim as the death of a lossy owner would.
    void forfeit();
    [[nodiscard]] bool claimed() const { return claimed_; }
    // Whether another process is a user.
    [[nodiscard]] bool contested() const;
    // Before the first fork: enters in the new table what has happened so far.
    void backfill();

private:
    void clear_owner(std::uint64_t kept_bits);
    void end_claim(std::uint64_t kept_bits);

    std::atomic<std::uint64_t>* word_ = nullptr;
    std::uint32_t last_claimant_ = 0;  // among this process and its ancestors
    bool joined_ = false;
    bool claimed_ = false;
    bool lossy_ : 1 = false;
    bool withdrawn_ : 1 = false;
    bool is_beyond_reach_ = false;
};

// Processes related by fork learn together, since each may have only one connection.
Precedents& precedents();
// Grows with each fork of this process or its ancestors.
std::uint32_t fork_count();
// Counts a fork. At the first, calls `backfill_all`, which must backfill every Share that it can
// find. Whoever makes one that it could have missed checks fork_count() afterwards.
void note_fork(void (*backfill_all)());
// In the parent and the child, for whatever other threads have made meanwhile.
void note_end_of_fork();
// `handler` runs on the service thread when another process knocks.
void set_knock_handler(void (*handler)());

}  // namespace rs
