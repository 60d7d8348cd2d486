#include "core/process/epoll_mirrors.hpp"

#include "core/base/tuning.hpp"
#include "core/process/epoll_set.hpp"

namespace rs::process {

EpollMirrors::EpollMirrors(EpollSet& set) : set_(set), review_(make_review()) {}

reactor::Task EpollMirrors::make_review() {
    return {set_, [this] { review(); }, reactor::Task::Kind::passenger};
}

void EpollMirrors::first_held() {
    if (!wanted_) review_.post_after(tuning::unattended_time);
}

void EpollMirrors::begin_wait() {
    ++waits_;
    if (BOOST_LIKELY(!may_exist_)) return;
    {
        const guest::Lock lock(set_.queue_mutex_);
        wanted_ = false;
    }
    update_members();
    const guest::Lock lock(set_.queue_mutex_);
    may_exist_ = false;
}

void EpollMirrors::end_wait() {
    --waits_;
    if (BOOST_LIKELY(attended_)) return;
    attended_ = true;
    review_.post_after(tuning::unattended_time);
}

// It stops at a wait that is under way, so that an idle process stays idle.
void EpollMirrors::review() {
    const bool attended = attended_.exchange(false);
    if (waits_ != 0 || set_.holds_ == 0) return;
    if (attended) {
        review_.post_after(tuning::unattended_time);
        return;
    }
    {
        const guest::Lock lock(set_.queue_mutex_);
        // Pairs with begin_wait(): a waiter is either counted here, or removes the mirrors.
        may_exist_ = true;
        if (waits_ != 0 || set_.kernel_waiters_ != 0) return;
        wanted_ = true;
    }
    update_members();
}

void EpollMirrors::update_members() {
    if (set_.holds_ == 0) return;
    set_.for_each_member([](EpollMember& member) {
        const guest::Lock lock(member.socket().mutex());
        member.update_mirror();
    });
}

void EpollMirrors::forget_parent() {
    waits_ = 0;
    attended_ = false;
    new (&review_) reactor::Task(make_review());
}

}  // namespace rs::process
