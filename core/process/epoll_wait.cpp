// Waiting on an epoll set.
#include <pthread.h>

#include <algorithm>
#include <optional>

#include "core/base/on_jump.hpp"
#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/process/arguments.hpp"
#include "core/process/epoll.hpp"
#include "core/process/epoll_set.hpp"

namespace rs::process {

namespace {

// Counts a thread that only the kernel's set can wake.
class KernelWaiter {
public:
    explicit KernelWaiter(std::atomic<unsigned>& count) : count_(&count) { ++count; }
    ~KernelWaiter() { end(); }
    KernelWaiter(const KernelWaiter&) = delete;
    KernelWaiter& operator=(const KernelWaiter&) = delete;
    void end() {
        if (count_ != nullptr) --*std::exchange(count_, nullptr);
    }

private:
    std::atomic<unsigned>* count_;
};

// A member that moves between us and the kernel during a look may be reported by both. Its `data`
// is all that the program knows it by. Returns how many of `ours` are left, at its front.
int merge_repeats(std::span<epoll_event> ours, std::span<epoll_event> kernels) {
    const auto end = std::remove_if(ours.begin(), ours.end(), [kernels](const epoll_event& event) {
        const auto twin = std::ranges::find_if(
            kernels, [&](const epoll_event& other) { return other.data.u64 == event.data.u64; });
        if (twin != kernels.end()) twin->events |= event.events;
        return twin != kernels.end();
    });
    return static_cast<int>(end - ours.begin());
}

}  // namespace

// One call, as the Source of wait_for().
class EpollSet::Wait {
public:
    Wait(EpollSet& set, std::span<epoll_event> events) : set_(set), events_(events) {
        set_.mirrors_.begin_wait();
    }
    ~Wait() {
        set_.mirrors_.end_wait();
        if (set_.sleeper_count_ != 0 || set_.hidden_) set_.hand_over();
        set_.close_if_due();
    }
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;

    int look(base::Time time, bool at_kernel) {
        has_looked_ = true;
        if (reactor::BellSet* bells = set_.bells_) bells->listen(at_kernel);
        return collect(time, at_kernel && kernel_may_answer(time), Harvest::all);
    }

    int collect(base::Time time, bool at_kernel, Harvest kind) {
        kernel_count_ = 0;
        const unsigned moves = set_.moves_;
        const bool kernels_turn = at_kernel && set_.kernel_first_.load(std::memory_order_relaxed);
        if (kernels_turn && !ask_kernel(events_)) return kernel_count_;
        const bool kernel_first = kernel_count_ != 0;
        int ours = set_.harvest(events_.subspan(kernel_count_), time, kind, hints_);
        // A member may just have gone back to the kernel.
        at_kernel = (at_kernel && !kernels_turn) || (ours == 0 && set_.holds_ == 0) ||
                    set_.gave_back_.load(std::memory_order_relaxed) ||
                    (ours != 0 && !hints_.left_later_half && kernel_may_answer(time));
        if (at_kernel && !kernel_first && !ask_kernel(events_.subspan(ours))) {
            return ours != 0 ? ours : kernel_count_;
        }
        // When the array is too short, the two kinds take turns to go first.
        if (kernels_turn ||
            (at_kernel && static_cast<std::size_t>(ours) + kernel_count_ == events_.size())) {
            set_.kernel_first_.store(!kernels_turn, std::memory_order_relaxed);
        }
        if (!kernel_first && kernel_count_ != 0) {
            const auto kernels = events_.begin() + ours;
            std::rotate(events_.begin(), kernels, kernels + kernel_count_);
            // A write to a lane may have come just before what the kernel has found.
            if (ours == 0) {
                if (reactor::BellSet* bells = set_.bells_) bells->listen(false);
                ours = set_.harvest(events_.subspan(kernel_count_), time, Harvest::all, hints_);
            }
        }
        if (BOOST_UNLIKELY(set_.moves_ != moves))
            ours =
                merge_repeats(events_.subspan(kernel_count_, ours), events_.first(kernel_count_));
        if (ours != 0 && kernel_count_ != 0 &&
            set_.is_worth_interleaving(time - hints_.oldest_stamp))
            set_.interleave(events_.first(kernel_count_ + ours), kernel_count_, time);
        return kernel_count_ + ours;
    }

    int sleep(base::Time deadline, const sigset_t* mask) {
        kernel_count_ = 0;
        const base::Time start = base::now();
        const bool is_first = !has_looked_;
        pollfd fds[1 + reactor::Sleeper::spare_entries] = {};
        {
            Listed listed(set_);
            fds[0] = {set_.fd(), POLLIN, 0};
            if (fds[0].fd < 0) return -EBADF;
            // With no room, what is ready only keeps us awake.
            const int ready = is_first ? set_.harvest({}, start, Harvest::all_and_cool, hints_)
                                       : collect(start, false, Harvest::all_and_cool);
            if (ready != 0) return ready;
            if (hints_.must_look_again)
                deadline = std::min(deadline, base::now() + Socket::look_again_time);
            std::optional<KernelWaiter> counted;
            if (set_.holds_ == 0) counted.emplace(set_.kernel_waiters_);
            if (counted && set_.holds_ == 0) {
                const int count = listed.sleeper.sleep_in_set(fds[0].fd, events_, deadline, mask);
                if (count > 0) return kernel_count_ = drop_flag_event(events_.first(count));
                // Any other error is from a number that has just been closed.
                return count == -EINTR || set_.fd() == fds[0].fd ? count : 0;
            }
            if (const int result = listed.sleep(fds, deadline, mask); result < 0) return result;
            has_looked_ = has_looked_ || listed.sleeper.has_slept();
        }
        if (BOOST_UNLIKELY(!has_looked_)) return 0;
        // Lanes are so quick that a peer can send all its requests during one wake-up. Taken as one
        // batch they are answered as one, and the two ends then work by turns for good. So this
        // reports what a wait that had woken sooner would have, unless they may have been ready
        // before it began.
        const bool at_kernel = fds[0].revents != 0;
        const base::Time time = base::now();
        set_.last_wait_slept_.store(time - start > tuning::longest_spin, std::memory_order_relaxed);
        return collect(time, at_kernel,
                       at_kernel || is_first ? Harvest::all : Harvest::earlier_half);
    }

    // If there is no lane to spin for, or just one for which that has not paid.
    bool sleeps_first(base::Time time) {
        if (BOOST_LIKELY(!set_.last_wait_slept_.load(std::memory_order_relaxed))) return false;
        set_.last_wait_slept_.store(false, std::memory_order_relaxed);
        const unsigned hot = set_.hot_count_.load(std::memory_order_relaxed);
        return hot == 0 || (hot == 1 && reactor::Spinner::only_sleeps(time));
    }

    [[nodiscard]] bool kernel_answered() const { return kernel_count_ > 0; }
    [[nodiscard]] reactor::Prospect prospect() const { return hints_.prospect; }

private:
    class Listed : public Asleep {
    public:
        explicit Listed(EpollSet& set) : set_(set) {
            sleeper.prepare();
            const guest::Lock lock(set_.queue_mutex_);
            set_.sleepers_.push_back(*this);
            ++set_.sleeper_count_;
            attends_ = !std::exchange(set_.bells_attended_, true);
        }
        ~Listed() {
            unlist();
            if (entered_ != nullptr) entered_->leave();
        }
        Listed(const Listed&) = delete;
        Listed& operator=(const Listed&) = delete;

        // One sleeper at a time listens to the bells, so that a ring does not wake them all.
        int sleep(pollfd* fds, base::Time deadline, const sigset_t* mask) {
            const unsigned left = set_.sleeps_with_inbox_.load(std::memory_order_relaxed);
            if (left != 0) set_.sleeps_with_inbox_.store(left - 1, std::memory_order_relaxed);
            reactor::BellSet* bells = set_.bells_;
            // This thread may have been watching them, while the one that listens slept.
            if (bells != nullptr && !attends_) std::exchange(bells, nullptr)->rest();
            if (bells == nullptr || left != 0 || set_.hidden_ || set_.has_inner_set_ ||
                !reactor::Sleeper::can_sleep_among_bells(deadline) || !bells->enter(set_.fd()))
                return sleeper.sleep(fds, 1, deadline, mask, bells, left == 0);

            entered_ = bells;
            const int result = sleeper.sleep_among(*bells, deadline, mask);
            if (result > 0) fds[0].revents = POLLIN;
            // A FIN that came before another member's event is to be reported with it.
            if (result > 0 || set_.holds_several()) reactor::pump_inbox();
            return result;
        }

    private:
        void unlist() {
            const guest::Lock lock(set_.queue_mutex_);
            set_.sleepers_.remove(*this);
            --set_.sleeper_count_;
            if (attends_) set_.bells_attended_ = false;
            Asleep* heir = set_.sleepers_.front();
            if (!set_.bells_attended_ && heir != nullptr) heir->sleeper.wake();
        }

        EpollSet& set_;
        reactor::BellSet* entered_ = nullptr;
        bool attends_;
    };

    // Now and then even if it seems empty, since it can be added to behind our back.
    bool kernel_may_answer(base::Time time) {
        if (set_.has_strangers_ || set_.member_count_ != set_.holds_) return true;
        if (time - set_.kernel_asked_.load(std::memory_order_relaxed) < tuning::inbox_interval)
            return false;
        set_.kernel_asked_.store(time, std::memory_order_relaxed);
        return true;
    }

    // False after an error, which is left in kernel_count_.
    bool ask_kernel(std::span<epoll_event> room) {
        if (room.empty()) return true;
        if (set_.gave_back_.load(std::memory_order_relaxed)) set_.gave_back_ = false;
        if (set_.flag_raised_) {
            const guest::Lock lock(set_.queue_mutex_);
            set_.update_flag();
        }
        int count = -EBADF;
        // Another thread may close that number meanwhile.
        for (int fd = -1; count < 0 && fd != set_.fd();) {
            fd = set_.fd();
            count = sys::call_int(SYS_epoll_pwait, fd, room.data(), room.size(), 0, nullptr, 0);
        }
        kernel_count_ = count < 0 ? count : drop_flag_event(room.first(count));
        return count >= 0;
    }

    EpollSet& set_;
    std::span<epoll_event> events_;
    int kernel_count_ = 0;
    bool has_looked_ = false;  // at the kernel's set
    Hints hints_;
};

// -EAGAIN if the wait has to go on with our members.
BOOST_FORCEINLINE int EpollSet::wait_in_kernel(std::span<epoll_event> events, Attempt direct) {
    KernelWaiter counted(kernel_waiters_);
    const base::OnJump on_jump(counted);
    mirrors_.note_kernel_wait();
    if (holds_ != 0) return -EAGAIN;
    const auto count = static_cast<int>(direct());
    if (count <= 0) return count;
    const int left = drop_flag_event(events.first(count));
    return left != 0 ? left : -EAGAIN;
}

[[gnu::hot]] int EpollSet::wait(std::span<epoll_event> events, const WaitLimits& limits,
                                Attempt direct) {
    WaitLimits rest = limits;
    timespec left{};
    if (holds_.load(std::memory_order_relaxed) == 0) {
        if (BOOST_UNLIKELY(any_incoming_.load(std::memory_order_relaxed) ||
                           hot_count_.load(std::memory_order_relaxed) != 0)) {
            hand_over();  // lets go of members that have left
        }
        const base::Time start = limits.timeout != nullptr ? base::now() : base::Time{};
        if (const int count = wait_in_kernel(events, direct); count != -EAGAIN) return count;
        if (limits.timeout != nullptr) {
            left = base::time_left(start + base::to_duration(*limits.timeout));
            rest.timeout = &left;
        }
    }
    pthread_testcancel();
    // A fault under the set's lock would leave it locked, if the handler jumps out.
    if (BOOST_UNLIKELY(!is_writable(events.data()))) return -EFAULT;
    const guest::Critical critical;
    Wait call(*this, events);
    if (BOOST_LIKELY(rest.timeout == nullptr ||
                     (rest.timeout->tv_sec | rest.timeout->tv_nsec) != 0))
        return wait_for(call, rest);
    // Unlike poll, it then takes no notice of signals.
    const int count = wait_for(call, {rest.timeout, nullptr});
    return count == -EINTR ? 0 : count;
}

[[gnu::hot]] int drop_flag_event(std::span<epoll_event> events) {
    const auto end = std::remove_if(events.begin(), events.end(), [](const epoll_event& event) {
        return event.data.u64 == flag_data;
    });
    return static_cast<int>(end - events.begin());
}

}  // namespace rs::process
