// Delivering a device's completions.
//
// At every moment the queues are armed or a tick is pending, so nothing depends on the program's
// calls. The tick replaces arming while the program is busy and nobody sleeps: interrupts would
// then only wake the service thread, to do what the program is about to.
#include <algorithm>

#include "core/reactor/spinner.hpp"
#include "core/verbs/device.hpp"

namespace rs::verbs {
namespace {

constexpr int batch_size = 32;
constexpr unsigned events_per_acknowledgement = 64;
constexpr unsigned polls_when_busy = 8;
constexpr auto quick_tick = std::chrono::milliseconds(1);
constexpr auto slow_tick = std::chrono::milliseconds(10);
// A program that sleeps for each message is busy if this many come in this time.
constexpr unsigned wakes_per_lap = 8;
constexpr auto busy_lap = 4 * slow_tick;

}  // namespace

void Device::poll() {
    ++polls_;
    if (soft_) reactor::Spinner::awaits_kernel_threads(doorbell_cost_.patience());
    drain();
}

void Device::drain() {
    base::List<QueuePair, QueuePair> touched;
    ibv_wc batch[batch_size];
    for (const Queue& queue : queues_) {
        // This ends, because receives are only posted again in after_completions().
        for (int count = batch_size; count == batch_size && queue.users != 0;) {
            count = ibv_poll_cq(queue.queue.get(), batch_size, batch);
            if (BOOST_UNLIKELY(count < 0)) fail(0);
            QueuePair* last = nullptr;
            for (int i = 0; i < count; ++i) {
                if (last == nullptr || batch[i].qp_num != batch[i - 1].qp_num) {
                    const auto found = queue_pairs_.find(batch[i].qp_num);
                    last = found != queue_pairs_.end() ? found->second : nullptr;
                    if (last == nullptr) continue;
                    if (!touched.linked(*last)) touched.push_back(*last);
                }
                last->consumer_.on_completion(batch[i]);
            }
        }
    }
    while (QueuePair* queue_pair = touched.pop_front()) queue_pair->consumer_.after_completions();
}

// The caller must drain afterwards: what is already queued raises no event.
void Device::arm() {
    if (!ticking_) polls_ = 0;
    for (Queue& queue : queues_) {
        if (queue.armed || queue.users == 0) continue;
        const guest::Foreign foreign;
        queue.armed = ibv_req_notify_cq(queue.queue.get(), 0) == 0;
        if (!queue.armed) fail(0);
    }
}

void Device::on_channel() {
    ibv_cq* signalled = nullptr;
    void* unused = nullptr;
    int error = 0;
    {
        const guest::Foreign foreign;
        if (api().ibv_get_cq_event(channel_.get(), &signalled, &unused) != 0) error = errno;
    }
    if (error == EAGAIN || error == EINTR) return;
    if (error != 0) return retire();

    const guest::Lock lock(mutex_);
    for (Queue& queue : queues_) {
        if (queue.queue.get() != signalled) continue;
        queue.armed = false;
        if (++queue.unacknowledged == events_per_acknowledgement) {
            api().ibv_ack_cq_events(signalled, std::exchange(queue.unacknowledged, 0));
        }
    }
    if (retired_) return;
    const bool busy = (awaited_ != 0 && count_wake()) || polls_ >= polls_when_busy;
    drain();
    if (awaited_ == 0 && busy) {
        if (!ticking_) post_tick();
        return;
    }
    arm();
    drain();
}

// Returns whether sleepers are being woken often.
bool Device::count_wake() {
    woke_sleeper_ = true;
    if (ticking_) return true;
    if (++wakes_ % wakes_per_lap != 0) return false;
    const base::Time now = base::now();
    return now - std::exchange(lap_time_, now) < busy_lap;
}

void Device::post_tick() {
    ticking_ = true;
    polls_ = 0;
    woke_sleeper_ = false;
    ticking_quickly_ = std::exchange(was_pressed_, false) || pressing_ != 0;
    tick_.post_after(ticking_quickly_ ? quick_tick : slow_tick);
}

void Device::on_tick() {
    const guest::Lock lock(mutex_);
    if (retired_) return;
    ticking_ = false;
    if (woke_sleeper_ || polls_ >= polls_when_busy) post_tick();
    if (!ticking_ || awaited_ != 0) arm();
    drain();
}

void QueuePair::change_pressing() {
    if (!queue_pair_) return;
    Device& device = *device_;
    pressing_ = !pressing_;
    device.pressing_ += pressing_ ? 1 : -1;
    device.was_pressed_ = true;
    if (pressing_ && device.ticking_ && !device.retired_ &&
        !std::exchange(device.ticking_quickly_, true)) {
        device.tick_.post_after(quick_tick);
    }
}

void QueuePair::set_awaited(bool awaited) {
    if (!queue_pair_) return;
    if (awaited != awaited_) device_->awaited_ += awaited ? 1 : -1;
    awaited_ = awaited;
    if (awaited && !device_->retired_) device_->arm();
}

}  // namespace rs::verbs
