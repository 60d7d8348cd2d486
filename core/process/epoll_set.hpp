#pragma once

#include <sys/epoll.h>

#include <vector>

#include "core/base/tuning.hpp"
#include "core/guest/heirs.hpp"
#include "core/process/epoll_member.hpp"
#include "core/process/epoll_mirrors.hpp"
#include "core/process/wait.hpp"
#include "core/reactor/bell_set.hpp"
#include "core/reactor/service.hpp"
#include "core/reactor/sleeper.hpp"

namespace rs::process {

// The program's epoll descriptor stays a real one. This is the ready list beside it, for the
// members whose sockets are managed.
class EpollSet final : public Description {
public:
    explicit EpollSet(int fd) : Description(Kind::epoll, fd) {}

    // `direct` makes the program's own call, and returns its count or -errno.
    int wait(std::span<epoll_event> events, const WaitLimits& limits, Attempt direct);

    // Someone other than our wait() can see the set, so its members go back to the kernel.
    bool leave(status::Reason reason) override;
    void evict(status::Reason reason) override;
    // Another program is about to inherit the set. False if it has to leave(), because some process
    // answers for members. Otherwise hold() will look for that program first.
    bool lend();
    // The process is giving up our thread and descriptors. Members may stay: their lanes have
    // bytes.
    void vacate();
    // Takes back what it needs to answer them.
    void expect_children();
    // Before an exec, and after one that has failed: for members that could not go back.
    void mirror_for_next_program(bool wanted);
    void switch_descriptor(int other) override;
    void close() override;

    // The kernel's set has descriptors that are not members of ours.
    void expect_strangers() { has_strangers_ = true; }
    // One of them is an epoll set. The kernel limits their depth, and nesting ours would add to it.
    void expect_inner_set() { has_inner_set_ = true; }
    // Call before the kernel's set gets any new member of the program's.
    void unnest() {
        if (reactor::BellSet* bells = bells_; bells != nullptr && adopted()) bells->unnest();
    }

    // For members, under their socket's lock.
    void add(EpollMember& member);
    void remove(EpollMember& member);
    // Counts a member that is taken over. False if the set does not allow it.
    bool hold(bool regardless);
    void drop_hold();
    // Before a registration goes back to the kernel, and after one has been taken from it.
    void note_move() { ++moves_; }
    // Whether the kernel is known to have `member` as a one-shot that has fired. It is slow.
    [[nodiscard]] bool has_disarmed(int member) const;
    [[nodiscard]] bool holds_several() const { return holds_.load(std::memory_order_relaxed) > 1; }
    // Whether it has connections that the kernel answers.
    [[nodiscard]] bool has_quiet_connections() const {
        return connection_count_.load(std::memory_order_relaxed) >
               holds_.load(std::memory_order_relaxed);
    }
    [[nodiscard]] bool hidden() const { return hidden_; }
    [[nodiscard]] const EpollMirrors& mirrors() const { return mirrors_; }
    // In a harvest: has the socket queue its member when it changes.
    void arm(Socket& socket, std::uint32_t wanted);
    // Under any lock.
    void enqueue(EpollMember& member);

private:
    friend class EpollMirrors;
    class Wait;
    struct Asleep : base::ListNode<> {
        reactor::Sleeper sleeper;
    };
    using Cooling = EpollMember::Cooling;
    using Queue = base::List<EpollMember, InQueue>;

    void forget_parent() override;
    void meet_owner() override;
    template <typename Visit>
    void for_each_member(Visit visit) {
        std::vector<base::Ref<EpollMember>> members;
        {
            const guest::Lock lock(queue_mutex_);
            for (EpollMember& member : members_) members.emplace_back(&member);
        }
        for (const auto& member : members) visit(*member);
    }
    struct Hints {
        reactor::Prospect prospect = reactor::Prospect::none;
        bool must_look_again = false;  // see Socket::will_notify
        bool left_later_half = false;
        base::Time oldest_stamp = base::never;  // of what was reported
    };
    enum class Harvest : std::uint8_t { all, all_and_cool, earlier_half };
    // Looks at each hot member once, and reports them in the order in which they became ready.
    // With no room in `events`, it only cools them.
    int harvest(std::span<epoll_event> events, base::Time time, Harvest kind, Hints& hints);
    // Returns whether that order is certain.
    bool line_up(base::Time time);
    // The first `kernel_count` events are the kernel's, and the rest are from the last harvest.
    void interleave(std::span<epoll_event> events, std::size_t kernel_count, base::Time time);
    [[nodiscard]] bool is_worth_interleaving(base::Duration waited) const;
    bool put_back(EpollMember& member, bool stays_hot);
    // Makes sure that whoever else waits hears of what is ready now or later.
    void hand_over();
    int wait_in_kernel(std::span<epoll_event> events, Attempt direct);
    void wake_sleepers();
    // As in the kernel, a set that is closed lasts until its waits have ended.
    void close_if_due();
    // Under queue_mutex_.
    bool heirs_have_let_go();
    bool refuse_hold();
    bool open_flag();
    void update_flag(bool must_be_asked = false);

    // Guarded by mutex(), which one harvest at a time holds.
    base::List<EpollMember, InSet> inherited_;  // the parent's members, until the first use
    Queue hot_;
    std::atomic<unsigned> hot_count_{0};
    unsigned lined_up_ = 0;  // how many at the front are known to be in order
    struct Report {
        base::Time since;
        unsigned place;
        epoll_event event;
        EpollMember* member;

        bool operator<(const Report& other) const {
            return since != other.since ? since < other.since : place < other.place;
        }
    };
    std::vector<Report> reports_;
    std::atomic<bool> kernel_first_{false};
    base::Ref<reactor::BellSet> own_bells_;
    std::atomic<reactor::BellSet*> bells_{nullptr};  // the same, for waiters
    std::atomic<unsigned> sleeps_with_inbox_{0};
    std::atomic<bool> last_wait_slept_{false};

    guest::Mutex queue_mutex_;  // inside sockets' locks; guards the rest
    base::List<EpollMember, InSet> members_;
    Queue incoming_;
    std::atomic<bool> any_incoming_{false};
    base::List<Asleep> sleepers_;
    std::atomic<unsigned> sleeper_count_{0};
    bool lent_ = false;
    base::Time refuses_until_{};
    base::Duration refusal_time_ = tuning::vacancy;
    base::Time made_ = guest::birth_clock();  // `never` in a forked child
    bool bells_attended_ = false;             // by one of the sleepers
    std::atomic<unsigned> member_count_{0};
    std::atomic<unsigned> connection_count_{0};
    std::atomic<unsigned> holds_{0};
    std::atomic<bool> has_strangers_{false};
    std::atomic<bool> has_inner_set_{false};
    std::atomic<bool> gave_back_{false};  // a member, since the kernel was last asked
    std::atomic<unsigned> moves_{0};
    std::atomic<base::Time> kernel_asked_{};
    std::atomic<unsigned> kernel_waiters_{0};
    std::atomic<bool> hidden_{false};
    std::atomic<bool> close_is_due_{false};
    EpollMirrors mirrors_{*this};
    // An eventfd in the kernel's set. It is raised to fetch threads out of the kernel's epoll_wait,
    // and to make a hidden set readable for members that cannot go back to the kernel.
    guest::Fd flag_;
    std::atomic<bool> flag_raised_{false};
};

}  // namespace rs::process
