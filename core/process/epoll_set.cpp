// An epoll set's members and queues.
#include "core/process/epoll_set.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <vector>

#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/fdinfo.hpp"
#include "core/guest/small_file.hpp"
#include "core/process/epoll.hpp"

namespace rs::process {
namespace {

// Under a lock, which spares the atomic addition.
void adjust(std::atomic<unsigned>& counter, int change) {
    counter.store(counter.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
}

}  // namespace

[[gnu::hot]] void EpollSet::add(EpollMember& member) {
    const guest::Lock lock(queue_mutex_);
    members_.push_back(member);
    adjust(member_count_, 1);
    if (member.is_connection()) adjust(connection_count_, 1);
}

[[gnu::hot]] void EpollSet::remove(EpollMember& member) {
    const guest::Lock lock(queue_mutex_);
    members_.remove(member);
    // No wait may ever come to take it.
    if (BOOST_UNLIKELY(std::exchange(member.is_incoming, false))) {
        incoming_.remove(member);
        member.release();
    }
    adjust(member_count_, -1);
    if (member.is_connection()) adjust(connection_count_, -1);
}

bool EpollSet::hold(bool regardless) {
    const guest::Lock lock(queue_mutex_);
    if (!regardless && (hidden_ || (holds_ == 0 && base::now() < refuses_until_))) return false;
    if (!regardless && (!heirs_have_let_go() || share().claim(false) != status::Reason::none))
        return refuse_hold();
    if (holds_ == 0) mirrors_.first_held();
    // Pairs with wait_in_kernel(): a waiter is either counted here, or sees the hold.
    if (holds_.fetch_add(1) != 0 || (kernel_waiters_ == 0 && !hidden_)) return true;
    if (!open_flag() && !regardless) {
        holds_ = 0;
        share().release();
        return refuse_hold();
    }
    update_flag();
    return true;
}

// The other holder, or the shortage, may soon be gone. But to ask again is dear.
bool EpollSet::refuse_hold() {
    if (holds_ != 0) hidden_ = true;
    refuses_until_ = base::now() + refusal_time_;
    refusal_time_ = std::min(refusal_time_ * tuning::back_off, tuning::longest_refusal);
    return false;
}

// A forked child that execs tells the others by the bar.
bool EpollSet::lend() {
    adopt();
    const guest::Lock lock(queue_mutex_);
    if (holds_ != 0) return false;
    lent_ = true;
    share().bar();
    return !share().has_owner();
}

// An earlier child that uses the set then restores them from its own memory.
void EpollSet::vacate() {
    const guest::Lock lock(queue_mutex_);
    share().withdraw();
}

void EpollSet::expect_children() {
    const guest::Lock lock(queue_mutex_);
    if (share().withdrawn()) share().claim(false);
}

bool EpollSet::heirs_have_let_go() {
    if (holds_ != 0 || made_ == base::never) return !lent_;
    // Before the look, so that a child which it misses bars the set again.
    if (!share().unbar() && !lent_) return true;
    lent_ = guest::heirs_may_hold_set(fd(), made_);
    if (lent_) share().bar();
    return !lent_;
}

void EpollSet::drop_hold() {
    const guest::Lock lock(queue_mutex_);
    gave_back_ = true;
    if (holds_.fetch_sub(1) != 1) return;
    if (flag_) sys::call(SYS_epoll_ctl, fd(), EPOLL_CTL_DEL, flag_.get(), nullptr);
    flag_.reset();
    flag_raised_ = false;
    share().release();
}

// From lines such as "tfd:       19 events: 40000000 data: ...".
bool EpollSet::has_disarmed(int member) const {
    // The kernel formats the whole set for each reader.
    constexpr unsigned most_members = 2048;
    if (member_count_ - holds_ > most_members) return false;
    bool found = false;
    bool armed = false;
    const int result = guest::for_each_fdinfo_line(fd(), [&](std::string_view line) {
        if (guest::number_after(line, "tfd:", 10) != static_cast<std::uint64_t>(member)) return;
        found = true;
        // The kernel clears this bit with the others, and nothing else can.
        armed |= (guest::number_after(line, "events:", 16).value_or(EPOLLERR) & EPOLLERR) != 0;
    });
    return result == 0 && found && !armed;
}

bool EpollSet::open_flag() {
    if (flag_) return true;
    if (flag_.open([] { return sys::call(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK); }) < 0)
        return false;
    epoll_event event{EPOLLIN, {.u64 = flag_data}};
    if (sys::call(SYS_epoll_ctl, fd(), EPOLL_CTL_ADD, flag_.get(), &event) < 0) flag_.reset();
    return static_cast<bool>(flag_);
}

void EpollSet::update_flag(bool must_be_asked) {
    if (!flag_) return;
    const bool wanted = (hidden_ && (any_incoming_ || must_be_asked)) || kernel_waiters_ != 0;
    if (flag_raised_.exchange(wanted) == wanted) return;
    std::uint64_t count = 1;
    sys::call(wanted ? SYS_write : SYS_read, flag_.get(), &count, sizeof count);
}

void EpollSet::arm(Socket& socket, std::uint32_t wanted) {
    if (!own_bells_) {
        own_bells_ = base::make_ref<reactor::BellSet>();
        bells_ = own_bells_.get();
    }
    // Nobody listens to the bells of a set that is waited for behind our back.
    if (!own_bells_ || hidden_) return socket.arm(wanted);
    const bool had_bells = own_bells_->fd() >= 0;
    if (!socket.arm_bell(wanted, *own_bells_))
        sleeps_with_inbox_.store(tuning::sleeps_with_inbox, std::memory_order_relaxed);
    // Whoever is asleep already is not listening to them.
    if (!had_bells && own_bells_->fd() >= 0) wake_sleepers();
}

void EpollSet::wake_sleepers() {
    const guest::Lock lock(queue_mutex_);
    for (Asleep& asleep : sleepers_) asleep.sleeper.wake();
}

void EpollSet::enqueue(EpollMember& member) {
    member.retain();
    const guest::Lock lock(queue_mutex_);
    incoming_.push_back(member);
    member.is_incoming = true;
    any_incoming_.store(true, std::memory_order_relaxed);
    if (Asleep* first = sleepers_.front()) first->sleeper.wake();
    if (hidden_) update_flag();
}

int EpollSet::harvest(std::span<epoll_event> events, base::Time time, Harvest kind, Hints& hints) {
    const bool cool = kind == Harvest::all_and_cool;
    const guest::Lock lock(mutex());
    if (any_incoming_.load(std::memory_order_relaxed)) {
        const guest::Lock queue_lock(queue_mutex_);
        for (; EpollMember* member = incoming_.pop_front(); ++hot_count_) {
            member->is_incoming = false;
            hot_.push_back(*member);
        }
        any_incoming_.store(false, std::memory_order_relaxed);
    }
    if (!events.empty() && reports_.capacity() < hot_count_) reports_.reserve(2 * hot_count_);
    const bool halves = kind == Harvest::earlier_half && hot_count_ > 1;
    if (!events.empty() && (halves || events.size() < hot_count_) && lined_up_ == 0) {
        if (line_up(time) && halves && lined_up_ != 0)
            events = events.first(std::min<std::size_t>(events.size(), (lined_up_ + 1) / 2));
    }
    // So that their cache misses overlap.
    if (hot_count_ > 1 && hot_count_ <= events.size()) {
        for (const EpollMember& member : hot_) member.prefetch();
    }
    reports_.clear();
    hints = {};
    for (unsigned left = hot_count_; left != 0 && (cool || reports_.size() < events.size());
         --left) {
        EpollMember* member = hot_.pop_front();
        lined_up_ -= lined_up_ != 0 ? 1 : 0;
        epoll_event event{};
        const EpollMember::Look look =
            member->look(reports_.size() < events.size() ? &event : nullptr, time,
                         cool ? Cooling::always : Cooling::if_idle);
        if (look.reports) {
            const base::Time since = member->ready_since();
            reports_.push_back({since, static_cast<unsigned>(reports_.size()), event, {}});
            if (since != base::Time{}) hints.oldest_stamp = std::min(hints.oldest_stamp, since);
        }
        hints.prospect = std::max(hints.prospect, look.prospect);
        hints.must_look_again |= look.must_look_again;
        put_back(*member, look.stays_hot);
    }
    hints.left_later_half = halves && lined_up_ != 0;
    if (reports_.size() > 1) std::sort(reports_.begin(), reports_.end());
    std::ranges::transform(reports_, events.begin(), &Report::event);
    return static_cast<int>(reports_.size());
}

// There may not be room for all that are ready, so the earliest go to the front. Those that become
// ready later belong behind them, so this is not needed again until they have had their turn.
bool EpollSet::line_up(base::Time time) {
    reports_.clear();
    for (unsigned left = hot_count_, place = 0; left != 0; --left) {
        EpollMember* member = hot_.pop_front();
        if (!put_back(*member, member->look(nullptr, time, Cooling::never).stays_hot)) continue;
        reports_.push_back({member->ready_since(), place++, {}, member});
        lined_up_ += member->ready_since() != base::never ? 1 : 0;
    }
    std::sort(reports_.begin(), reports_.end());
    for (const Report& report : reports_) {
        hot_.remove(*report.member);
        hot_.push_back(*report.member);
    }
    // These two are a member's guesses, for readiness that has no stamp.
    return std::ranges::none_of(reports_, [time](const Report& report) {
        return report.since == base::Time{} || report.since == time;
    });
}

bool EpollSet::put_back(EpollMember& member, bool stays_hot) {
    if (stays_hot) {
        hot_.push_back(member);
    } else {
        --hot_count_;
        member.release();
    }
    return stays_hot;
}

void EpollSet::hand_over() {
    Hints hints;
    harvest({}, base::now(), Harvest::all_and_cool, hints);
    if (reactor::BellSet* bells = bells_) bells->rest();
    const guest::Lock lock(queue_mutex_);
    update_flag(hints.must_look_again);
}

void EpollSet::switch_descriptor(int other) {
    set_fd(other);
    unnest();
    if (adopted()) wake_sleepers();  // they go by the number
}

bool EpollSet::leave(status::Reason /*reason*/) {
    if (hidden_.exchange(true) && (holds_ == 0 || flag_)) return true;
    for_each_member([](EpollMember& member) {
        if (member.socket().has_kernel_path()) member.socket().leave(status::Reason::epoll_hidden);
    });
    if (guest::in_vfork_child()) return true;
    for_each_member([](EpollMember& member) { member.review(); });
    {
        const guest::Lock lock(queue_mutex_);
        if (holds_ != 0) open_flag();
    }
    hand_over();
    return true;
}

void EpollSet::evict(status::Reason /*reason*/) {
    hidden_ = true;
    for_each_member([](EpollMember& member) {
        member.socket().evict(status::Reason::epoll_hidden);
        member.review();
    });
}

void EpollSet::mirror_for_next_program(bool wanted) {
    if (!hidden_ || holds_ == 0) return;
    for_each_member([wanted](EpollMember& member) { member.mirror_for_next_program(wanted); });
}

void EpollSet::close() {
    if (mirrors_.has_waits()) {
        held().duplicate(fd());
        switch_descriptor(-1);
    }
    close_is_due_ = true;
    close_if_due();
}

void EpollSet::close_if_due() {
    if (BOOST_LIKELY(!close_is_due_) || mirrors_.has_waits() || !close_is_due_.exchange(false))
        return;
    for (;;) {
        base::Ref<EpollMember> member;
        {
            const guest::Lock lock(queue_mutex_);
            member = base::Ref<EpollMember>(members_.front());
        }
        if (!member) break;
        member->detach();
    }
    hand_over();
    if (reactor::BellSet* bells = bells_) bells->close();
    mirrors_.close();
    held().reset();
    quit();
}

void EpollSet::forget_parent() {
    hot_.forget();
    hot_count_ = lined_up_ = 0;
    new (&reports_) std::vector<Report>;  // another thread may have been changing it
    own_bells_.leak();
    bells_ = nullptr;
    queue_mutex_.reset();
    bells_attended_ = false;
    // Followed forwards, the list is whole even if another thread was changing it.
    for (EpollMember& member : members_) inherited_.push_back(member);
    members_.forget();
    incoming_.forget();
    sleepers_.forget();
    any_incoming_ = flag_raised_ = false;
    has_strangers_ = true;
    made_ = base::never;
    member_count_ = connection_count_ = sleeper_count_ = holds_ = kernel_waiters_ = 0;
    mirrors_.forget_parent();
    flag_.reset();
}

void EpollSet::meet_owner() {
    const bool has_died = await_owner() == Share::Owner::died;
    const guest::Lock lock(mutex());
    while (EpollMember* member = inherited_.pop_front()) member->inherit(has_died);
}

}  // namespace rs::process
