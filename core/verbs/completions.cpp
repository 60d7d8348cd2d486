// Delivering completions: by the program's polls, by events and by the tick.
#include "core/reactor/spinner.hpp"
#include "core/verbs/device.hpp"

namespace rs::verbs {
namespace {

constexpr int batch_size = 32;
constexpr unsigned polls_when_busy = 8;
constexpr auto quick_tick = std::chrono::milliseconds(1);
constexpr auto slow_tick = std::chrono::milliseconds(10);
// A program that sleeps for each message is busy if this many come in this time.
constexpr unsigned wakes_per_lap = 8;
constexpr auto busy_lap = 4 * slow_tick;

}  // namespace

void QueuePair::poll() {
    if (!queue_) return;
    ++polls_;
    if (device_->soft_) reactor::Spinner::awaits_kernel_threads(device_->doorbell_cost_.patience());
    drain();
}

void QueuePair::drain() {
    ibv_wc batch[batch_size];
    bool any = false;
    // This ends, because receives are only posted again in after_completions().
    for (int count = batch_size; count == batch_size;) {
        count = ibv_poll_cq(queue_.get(), batch_size, batch);
        if (BOOST_UNLIKELY(count < 0)) consumer_.on_failure();
        for (int i = 0; i < count; ++i) consumer_.on_completion(batch[i]);
        any = any || count > 0;
    }
    if (any) consumer_.after_completions();
}

// The caller must drain afterwards: what is already queued raises no event.
void QueuePair::arm() {
    if (!ticking_) polls_ = 0;
    if (armed_ || !queue_ || device_->retired_) return;
    const guest::Foreign foreign;
    armed_ = ibv_req_notify_cq(queue_.get(), 0) == 0;
    if (!armed_) consumer_.on_failure();
}

bool QueuePair::left_to_holder() {
    Holder seen = Holder::copying;
    return holder_.compare_exchange_strong(seen, Holder::owes_a_look) || seen != Holder::brief;
}

void QueuePair::end_copy() {
    if (holder_.exchange(Holder::brief) != Holder::owes_a_look || !queue_) return;
    armed_ = false;
    arm();
    drain();
}

bool QueuePair::on_event() {
    if (left_to_holder()) return false;
    const guest::Lock lock(mutex_);
    armed_ = false;
    const bool busy = (awaited_ && count_wake()) || polls_ >= polls_when_busy;
    drain();
    if (awaited_ || !busy) {
        arm();
        drain();
        return false;
    }
    if (std::exchange(ticking_, true)) return false;
    polls_ = 0;
    woke_sleeper_ = false;
    if (std::exchange(was_pressed_, false) || pressing_) device_->hurry();
    return true;
}

// Returns whether sleepers are being woken often.
bool QueuePair::count_wake() {
    woke_sleeper_ = true;
    if (ticking_) return true;
    if (++wakes_ % wakes_per_lap != 0) return false;
    const base::Time now = base::now();
    return now - std::exchange(lap_time_, now) < busy_lap;
}

bool QueuePair::on_tick(bool& pressed) {
    // The holder is busy, and the next tick comes soon.
    if (holder_ != Holder::brief) return pressed = true;
    const guest::Lock lock(mutex_);
    ticking_ = std::exchange(woke_sleeper_, false) || polls_ >= polls_when_busy;
    polls_ = 0;
    if (!ticking_ || awaited_) arm();
    drain();
    if ((std::exchange(was_pressed_, false) || pressing_) && ticking_) pressed = true;
    return ticking_;
}

void QueuePair::change_pressing() {
    pressing_ = !pressing_;
    was_pressed_ = true;
    if (pressing_ && ticking_) device_->hurry();
}

void QueuePair::fail() {
    const guest::Lock lock(mutex_);
    drain();
    consumer_.on_failure();
}

void Device::hurry() {
    if (!hurried_.load(std::memory_order_relaxed) && !hurried_.exchange(true) && !retired_)
        tick_.post_after(quick_tick);
}

void Device::on_channel() {
    // With one queue pair, looking for a second event would only cost a system call.
    for (std::size_t taken = 0, most = 1; taken < most; ++taken) {
        ibv_cq* signalled = nullptr;
        void* unused = nullptr;
        int error = 0;
        {
            const guest::Foreign foreign;
            if (api().ibv_get_cq_event(channel_.get(), &signalled, &unused) == 0) {
                api().ibv_ack_cq_events(signalled, 1);
            } else {
                error = errno;
            }
        }
        if (error == EAGAIN || error == EINTR) return;
        if (error != 0) return retire();

        const guest::Lock lock(mutex_);
        most = std::min<std::size_t>(queue_pairs_.size(), batch_size);
        const auto found = queue_pairs_.find(signalled);
        if (retired_ || found == queue_pairs_.end() || !found->second->on_event()) continue;
        if (ticking_.empty()) tick_.post_after(slow_tick);
        ticking_.push_back(*found->second);
    }
}

void Device::on_tick() {
    const guest::Lock lock(mutex_);
    if (retired_) return;
    hurried_ = false;
    bool pressed = false;
    for (QueuePair& queue_pair : ticking_) {
        if (!queue_pair.on_tick(pressed)) decltype(ticking_)::remove(queue_pair);
    }
    if (pressed) hurry();
    if (!ticking_.empty()) tick_.post_after(slow_tick);
}

}  // namespace rs::verbs
