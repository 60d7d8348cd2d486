#include "core/reactor/sleeper.hpp"

#include <algorithm>
#include <memory>

#include "core/base/futex.hpp"
#include "core/guest/signals.hpp"
#include "core/reactor/bell_set.hpp"
#include "core/reactor/service_loop.hpp"

namespace rs::reactor {
namespace {

using namespace std::chrono_literals;

constexpr int event_room = 16;

// As epoll_pwait takes it.
long milliseconds_until(base::Time deadline) {
    if (deadline == base::never) return -1;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - base::now());
    return std::clamp<long>(left.count(), 0, INT_MAX);
}

// Holds the inbox for one sleep, also when the thread is cancelled in it.
class Lead {
public:
    explicit Lead(bool wanted) : held_(wanted && Service::get().take_lead()) {}
    ~Lead() {
        if (held_) Service::get().give_up_lead();
    }
    Lead(const Lead&) = delete;
    Lead& operator=(const Lead&) = delete;
    explicit operator bool() const { return held_; }

private:
    bool held_;
};

// The same for the bells. A cancelled thread may have been the only one to hear of an event.
class BellLead {
public:
    BellLead() : waker_(Service::get().take_bells()) {}
    ~BellLead() {
        if (waker_ != nullptr) Service::get().give_up_bells(answered_);
    }
    BellLead(const BellLead&) = delete;
    BellLead& operator=(const BellLead&) = delete;

    [[nodiscard]] const Waker* waker() const { return waker_; }
    void answer(std::span<const epoll_event> events, bool all) {
        Service::get().answer_bells(events);
        answered_ = all;
    }

private:
    const Waker* waker_;
    bool answered_ = false;
};

}  // namespace

void SharedFutex::wake(std::atomic<std::uint32_t>& word) {
    word.fetch_add(1);
    base::futex_wake(&word, INT_MAX, base::FutexScope::shared);
}

Sleeper::~Sleeper() {
    guest::this_thread.sleep_word = nullptr;
    guest::this_thread.sleep_event = nullptr;
    return_waker();
}

void Sleeper::return_waker() {
    if (waker_ != nullptr) Service::get().return_waker(*std::exchange(waker_, nullptr));
}

void Sleeper::wake() {
    const std::uint32_t state = state_.exchange(awake);
    if (state == in_futex) base::futex_wake(&state_);
    if (state == in_shared_futex) SharedFutex::wake(*futex_.word_);
    if (state == in_poll) waker_->ring();
    if (state == at_bells) bell_waker_->ring();
}

// Not libc's wrappers: they copy the time-out, which a deferred signal must be able to clear until
// the kernel has read it.
long Sleeper::call(long number, long a, long b, long c, long d, long e, long f) const {
    return cancellable_ ? sys::invoke_cancellable(number, a, b, c, d, e, f)
                        : sys::invoke(number, a, b, c, d, e, f);
}

// False if there is already a reason to be awake.
bool Sleeper::begin(State state, base::Time deadline, const sigset_t* mask) {
    constexpr base::Duration forever = 24h * 365;
    guest::this_thread.sleep_time =
        deadline == base::never ? base::to_timespec(forever) : base::time_left(deadline);
    std::uint32_t expected = prepared;
    has_slept_ = state_.compare_exchange_strong(expected, state) && !guest::interrupted(mask);
    return has_slept_;
}

void Sleeper::sleep_in_futex(base::Time deadline) {
    guest::this_thread.sleep_word = &state_;
    if (begin(in_futex, deadline, nullptr)) {
        call(SYS_futex, sys::to_word(&state_), FUTEX_WAIT_PRIVATE, in_futex,
             sys::to_word(&guest::this_thread.sleep_time), 0);
    }
    guest::this_thread.sleep_word = nullptr;
    state_ = awake;
}

void Sleeper::sleep_on(const SharedFutex& futex, base::Time deadline) {
    futex_ = futex;
    if (begin(in_shared_futex, deadline, nullptr)) {
        call(SYS_futex, sys::to_word(futex.word_), FUTEX_WAIT, futex.seen_,
             sys::to_word(&guest::this_thread.sleep_time), 0);
    }
    state_ = awake;
}

int Sleeper::sleep_in_poll(pollfd* fds, nfds_t count, base::Time deadline, const sigset_t* mask) {
    int result = 0;
    if (begin(waker_ != nullptr ? in_poll : prepared, deadline, mask)) {
        result = static_cast<int>(call(SYS_ppoll, sys::to_word(fds), sys::to_word(count),
                                       sys::to_word(&guest::this_thread.sleep_time),
                                       sys::to_word(mask), sizeof(std::uint64_t)));
    }
    state_ = awake;
    return result;
}

int Sleeper::sleep_in_kernel(pollfd* fds, nfds_t count, base::Time deadline, const sigset_t* mask) {
    return_waker();
    return sleep_in_poll(fds, count, deadline, mask);
}

// A deferred signal could not shorten this time-out, so none may come until the kernel has it.
int Sleeper::sleep_in_set(int set, std::span<epoll_event> events, base::Time deadline,
                          const sigset_t* mask) {
    std::uint64_t outer = 0;
    guest::change_mask(SIG_BLOCK, ~0ULL, &outer);
    const std::uint64_t* during = mask != nullptr ? guest::kernel_mask(mask) : &outer;
    long count = 0;
    if (begin(prepared, deadline, mask)) {
        count = call(SYS_epoll_pwait, set, sys::to_word(events.data()), std::ssize(events),
                     milliseconds_until(deadline), sys::to_word(during), sizeof outer);
    }
    state_ = awake;
    guest::change_mask(SIG_SETMASK, outer);
    return static_cast<int>(count);
}

void Sleeper::sleep_for_bell() {
    if (state_ != prepared) return;
    BellLead lead;
    if (lead.waker() == nullptr) return sleep_in_futex(base::never);
    epoll_event events[event_room];
    const int count =
        sleep_in_epoll(Service::get().bells_fd(), *lead.waker(), events, base::never, nullptr);
    lead.answer(std::span(events, std::max(count, 0)), count < event_room);
}

int Sleeper::sleep_in_epoll(int epoll, const Waker& waker, std::span<epoll_event> events,
                            base::Time deadline, const sigset_t* mask) {
    bell_waker_ = &waker;
    guest::this_thread.sleep_event = waker.fd.number();
    long count = 0;
    if (begin(at_bells, deadline, mask)) {
        count = call(SYS_epoll_pwait, epoll, sys::to_word(events.data()), std::ssize(events),
                     milliseconds_until(deadline), sys::to_word(mask), sizeof(std::uint64_t));
    }
    guest::this_thread.sleep_event = nullptr;
    state_ = awake;
    return static_cast<int>(count);
}

bool Sleeper::can_sleep_among_bells(base::Time deadline) {
    if (deadline == base::never) return true;
    const base::Duration left = deadline - base::now();
    return left > tuning::longest_overrun &&
           std::chrono::ceil<std::chrono::milliseconds>(left) - left <= tuning::longest_overrun;
}

int Sleeper::sleep_among(BellSet& bells, base::Time deadline, const sigset_t* mask) {
    bells.rest();
    epoll_event events[event_room];
    // A cancelled thread may have taken a bell's only edge.
    std::unique_ptr<BellSet, decltype([](BellSet* set) { set->warm_all(); })> if_cancelled(&bells);
    const int count = sleep_in_epoll(bells.fd(), bells.waker(), events, deadline, mask);
    static_cast<void>(if_cancelled.release());
    // Any other error is from a number that has just been moved.
    if (count <= 0) return count == -EINTR ? count : 0;
    const bool set_is_ready = bells.answer(std::span(events, count));
    if (count == event_room) bells.answer();
    return set_is_ready || count == event_room ? 1 : 0;
}

int Sleeper::sleep(pollfd* fds, nfds_t count, base::Time deadline, const sigset_t* mask,
                   BellSet* bells, bool all_by_bell) {
    if (bells != nullptr) bells->rest();
    if (state_ != prepared) return 0;
    Service& service = Service::get();
    const int bells_fd = bells != nullptr ? bells->fd() : -1;
    const bool needs_poll = count != 0 || mask != nullptr || bells_fd >= 0;
    {
        const Lead lead(!all_by_bell);
        if (waker_ == nullptr && (lead || needs_poll)) waker_ = service.borrow_waker();
        if (waker_ != nullptr && (lead || needs_poll)) {
            pollfd& own = fds[count] = {waker_->fd.get(), POLLIN, 0};
            pollfd& inbox = fds[count + 1] = {lead ? service.inbox_fd() : -1, POLLIN, 0};
            pollfd& rung = fds[count + 2] = {bells_fd, POLLIN, 0};
            const int result = sleep_in_poll(fds, count + spare_entries, deadline, mask);
            if (own.revents != 0) waker_->drain();
            if (inbox.revents != 0) service.pump();
            // A FIN that came before what woke us is to be reported with it.
            if (result > 0 && !lead) pump_inbox();
            if (rung.revents != 0) bells->answer();
            if (result != -EINVAL)
                return result - (own.revents != 0) - (inbox.revents != 0) - (rung.revents != 0);
            // RLIMIT_NOFILE caps the length of the array. A wake() may have been missed meanwhile.
            deadline = std::min(deadline, base::now() + 1ms);
            prepare();
        }
    }
    if (!needs_poll) {
        sleep_in_futex(deadline);
        return 0;
    }
    // With no descriptor to be woken by, all that is left is to look often.
    const int result = sleep_in_poll(fds, count, std::min(deadline, base::now() + 1ms), mask);
    if (bells != nullptr) bells->listen(true);
    return result;
}

}  // namespace rs::reactor
