#include "core/reactor/bell_set.hpp"

#include <algorithm>
#include <boost/container/static_vector.hpp>

#include "core/base/sys.hpp"
#include "core/reactor/epoll_control.hpp"

namespace rs::reactor {
namespace {

constexpr int bell_batch = 32;
// A bell's key is its index.
constexpr std::uint64_t waker_key = ~0ULL;
constexpr std::uint64_t nested_key = ~1ULL;

}  // namespace

int BellSet::add(Bell& bell) {
    const guest::Lock lock(mutex_);
    const std::size_t index = std::ranges::find(bells_, nullptr) - bells_.begin();
    try {
        if (index == bells_.size()) bells_.push_back(nullptr);
    } catch (const std::bad_alloc&) {
        return -ENOMEM;
    }
    int result = 0;
    if (!epoll_) result = epoll_.open([] { return sys::call(SYS_epoll_create1, EPOLL_CLOEXEC); });
    if (result == 0)
        result = epoll_control(epoll_, EPOLL_CTL_ADD, bell.socket_.get(), EPOLLIN | EPOLLET, index);
    if (result < 0) {
        close_if_unused();
        return result;
    }
    bells_[index] = &bell;
    ++count_;
    bell.index_ = index;
    // It may have been rung in its last set.
    warm(bell);
    return 0;
}

void BellSet::remove(Bell& bell) {
    const guest::Lock lock(mutex_);
    if (closed_) return;
    cool(bell);
    bells_[bell.index_] = nullptr;
    while (!bells_.empty() && bells_.back() == nullptr) bells_.pop_back();
    --count_;
    close_if_unused();
}

void BellSet::close() {
    const guest::Lock lock(mutex_);
    for (Bell& bell : hot_) cool(bell);
    bells_.clear();
    count_ = 0;
    close_if_unused();
    closed_ = true;
}

void BellSet::close_if_unused() {
    if (count_ != 0) return;
    if (entered_ != 0) return waker_.ring();
    epoll_.reset();
    waker_.fd.reset();
    nested_ = -1;
}

bool BellSet::enter(int set) {
    const guest::Lock lock(mutex_);
    if (count_ == 0) return false;
    if (nested_ < 0) {
        if (++sleeps_ < sleeps_to_nest_) return false;
        sleeps_to_nest_ *= 2;
        sleeps_ = 0;
        if (!nest(set)) return false;
    }
    ++entered_;
    return true;
}

bool BellSet::nest(int set) {
    if (!waker_.fd && (waker_.open() < 0 || epoll_control(epoll_, EPOLL_CTL_ADD, waker_.fd.get(),
                                                          EPOLLIN, waker_key) < 0)) {
        waker_.fd.reset();
        return false;
    }
    if (epoll_control(epoll_, EPOLL_CTL_ADD, set, EPOLLIN, nested_key) == 0) nested_ = set;
    return nested_ >= 0;
}

void BellSet::leave() {
    const guest::Lock lock(mutex_);
    --entered_;
    close_if_unused();
}

void BellSet::unnest() {
    const guest::Lock lock(mutex_);
    sleeps_ = 0;
    const int set = std::exchange(nested_, -1);
    if (set < 0) return;
    // If the number was closed behind our back, it may be a bell's by now.
    if (!guest::is_internal(set)) epoll_control(epoll_, EPOLL_CTL_DEL, set, 0, 0);
    if (entered_ != 0) waker_.ring();
}

bool BellSet::answer(std::span<const epoll_event> events) {
    {
        const guest::Lock lock(mutex_);
        warm_rung(events, true);
    }
    listen(false);
    return std::ranges::any_of(
        events, [](const epoll_event& event) { return event.data.u64 == nested_key; });
}

void BellSet::warm_rung(std::span<const epoll_event> events, bool drains_waker) {
    for (const epoll_event& event : events) {
        const std::uint64_t key = event.data.u64;
        if (key == waker_key && drains_waker) waker_.drain();
        if (key < bells_.size() && bells_[key] != nullptr) warm(*bells_[key]);
    }
}

void BellSet::cool(Bell& bell) {
    if (!hot_.linked(bell)) return;
    hot_.remove(bell);
    --hot_count_;
}

void BellSet::warm(Bell& bell) {
    if (hot_.linked(bell)) return;
    bell.idle_looks_ = 0;
    hot_.push_back(bell);
    ++hot_count_;
}

void BellSet::warm_all() {
    const guest::Lock lock(mutex_);
    for (Bell* bell : bells_) {
        if (bell != nullptr) warm(*bell);
    }
}

void BellSet::hear() {
    const guest::Lock lock(mutex_);
    epoll_event events[bell_batch];
    // Bounded, so that a flood cannot keep the thread here.
    for (long count = bell_batch, heard = 0; count == bell_batch && heard <= std::ssize(bells_);
         heard += count) {
        count = std::max(0L, sys::call(SYS_epoll_pwait, fd(), +events, bell_batch, 0, nullptr, 0));
        warm_rung(std::span(events, count), entered_ == 0);
    }
}

// In batches, because answering takes locks that come before ours.
void BellSet::answer_hot(bool rest) {
    for (unsigned left = hot_count_; left != 0;) {
        boost::container::static_vector<base::Ref<Bell>, bell_batch> rung;
        {
            const guest::Lock lock(mutex_);
            for (left = std::min<unsigned>(left, hot_count_); left != 0 && rung.size() < bell_batch;
                 --left) {
                Bell& bell = *hot_.pop_front();
                hot_.push_back(bell);
                const std::uint32_t state = bell.state_.load(std::memory_order_relaxed);
                bell.idle_looks_ = state != Bell::rung ? bell.idle_looks_ + hot_count_ : 0;
                const bool cools = rest || (count_ > tuning::few_bells &&
                                            bell.idle_looks_ > tuning::idle_bell_looks);
                if (state == Bell::watched && !cools) continue;
                if (bell.state_.exchange(cools ? Bell::unwatched : Bell::watched) == Bell::rung)
                    rung.emplace_back(&bell);
                if (cools) cool(bell);
            }
        }
        for (const base::Ref<Bell>& bell : rung) bell->answer();
    }
}

}  // namespace rs::reactor
