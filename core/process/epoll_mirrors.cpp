// When an epoll set's members have mirrors in the kernel: while nobody waits for it through us.
#include "core/base/tuning.hpp"
#include "core/process/epoll_set.hpp"

namespace rs::process {

reactor::Task EpollSet::make_review() {
    return {*this, [this] { review_attendance(); }, reactor::Task::Kind::passenger};
}

void EpollSet::begin_wait() {
    ++waits_;
    if (BOOST_LIKELY(!may_have_mirrors_)) return;
    {
        const guest::Lock lock(queue_mutex_);
        wants_mirrors_ = false;
    }
    update_mirrors();
    const guest::Lock lock(queue_mutex_);
    may_have_mirrors_ = false;
}

void EpollSet::end_wait() {
    --waits_;
    if (BOOST_LIKELY(attended_)) return;
    attended_ = true;
    review_.post_after(tuning::unattended_time);
}

// It stops at a wait that is under way, so that an idle process stays idle.
void EpollSet::review_attendance() {
    const bool attended = attended_.exchange(false);
    if (waits_ != 0 || holds_ == 0) return;
    if (attended) {
        review_.post_after(tuning::unattended_time);
        return;
    }
    {
        const guest::Lock lock(queue_mutex_);
        // Pairs with begin_wait(): a waiter is either counted here, or removes the mirrors.
        may_have_mirrors_ = true;
        if (waits_ != 0 || kernel_waiters_ != 0) return;
        wants_mirrors_ = true;
    }
    update_mirrors();
}

void EpollSet::update_mirrors() {
    if (holds_ == 0) return;
    for_each_member([](EpollMember& member) {
        const guest::Lock lock(member.socket().mutex());
        member.update_mirror();
    });
}

}  // namespace rs::process
