#include "core/reactor/service_loop.hpp"

#include <sys/epoll.h>
#include <sys/prctl.h>

#include <algorithm>

#include "core/base/futex.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/signals.hpp"
#include "core/guest/spawn.hpp"
#include "core/status/log.hpp"

namespace rs::reactor {
namespace {

using namespace std::chrono_literals;

// Spares a process whose lanes come and go a new thread for each.
constexpr int idle_grace_ms = 100;

constinit guest::PerProcess<std::atomic<unsigned>> endings;

int open_epoll(guest::Fd& fd) {
    return fd.open([] { return sys::call(SYS_epoll_create1, EPOLL_CLOEXEC); });
}

template <typename Call>
void run_callback(Call call) {
    try {
        call();
    } catch (const std::bad_alloc&) {
        status::log_info("a background step was dropped: memory is short");
    }
}

}  // namespace

constinit guest::PerProcess<Service> Service::instance;

int Service::ensure_running() {
    if (running_) return 0;
    if (!guest::lanes_are_survivable()) return -EPERM;
    guest::catch_memory_faults();
    guest::on_move([](int from, int to) { get().renumber(from, to); });
    int result = open_epoll(epoll_);
    if (result == 0) result = open_epoll(inbox_);
    if (result == 0) result = open_epoll(bells_);
    if (result == 0) result = kick_.open();
    if (result == 0) result = bell_waker_.open();
    if (result == 0)
        result = epoll_control(bells_, EPOLL_CTL_ADD, bell_waker_.fd.get(), EPOLLIN, kick_key);
    if (result == 0)
        result = epoll_control(epoll_, EPOLL_CTL_ADD, kick_.fd.get(), EPOLLIN, kick_key);
    if (result == 0)
        result = epoll_control(epoll_, EPOLL_CTL_ADD, inbox_.get(), EPOLLIN, inbox_key);
    if (result == 0) result = start_thread();
    if (result < 0) close_descriptors();
    running_ = result == 0;
    return result;
}

int Service::start_thread() {
    const auto start = [](void* self) -> void* {
        static_cast<Service*>(self)->run();
        return nullptr;
    };
    return guest::spawn_thread(start, this);
}

void Service::close_descriptors() {
    epoll_.reset();
    inbox_.reset();
    bells_.reset();
    kick_.fd.reset();
    bell_waker_.fd.reset();
    kicked_ = false;
    while (Waker* waker = free_wakers_.pop_front()) delete waker;
}

void Service::kick() {
    if (running_ && !guest::this_thread.is_service && !std::exchange(kicked_, true)) kick_.ring();
}

// The kernel tells exclusive sets in the order of their joining, until one has a waiter.
int Service::control(int operation, const Watch& watch) {
    const std::uint64_t key = std::uint64_t{slots_[watch.slot_].generation} << 32 | watch.slot_;
    const bool bell = watch.queue_ == Watch::Queue::bell;
    const std::uint32_t events = watch.events_ | (bell ? EPOLLEXCLUSIVE : 0U);
    if (bell) epoll_control(bells_, operation, watch.fd_, events, key);  // the inbox is enough
    const int result = epoll_control(watch.queue_ == Watch::Queue::service ? epoll_ : inbox_,
                                     operation, watch.fd_, events, key);
    if (bell && result < 0) epoll_control(bells_, EPOLL_CTL_DEL, watch.fd_, 0, 0);
    return result;
}

int Service::start(Watch& watch, int fd, std::uint32_t events, Watch::Queue queue) {
    watch.stop();
    const guest::Lock lock(mutex_);
    if (const int result = ensure_running(); result < 0) return result;
    if (first_free_slot_ == slots_.size()) {
        try {
            slots_.push_back({nullptr, 0, first_free_slot_ + 1});
        } catch (const std::bad_alloc&) {
            return -ENOMEM;
        }
    }
    __atomic_store_n(&watch.fd_, fd, __ATOMIC_RELAXED);
    watch.events_ = events;
    watch.queue_ = queue;
    watch.slot_ = first_free_slot_;
    if (const int result = control(EPOLL_CTL_ADD, watch); result < 0) {
        __atomic_store_n(&watch.fd_, -1, __ATOMIC_RELAXED);
        return result;
    }
    Slot& slot = slots_[watch.slot_];
    first_free_slot_ = slot.next_free;
    slot.watch = &watch;
    ++watch_count_;
    watch.owner_.retain();
    return 0;
}

void Service::stop(Watch& watch) {
    {
        const guest::Lock lock(mutex_);
        if (watch.fd_ < 0 || watch.slot_ >= slots_.size() || slots_[watch.slot_].watch != &watch)
            return;
        control(EPOLL_CTL_DEL, watch);
        __atomic_store_n(&watch.fd_, -1, __ATOMIC_RELAXED);
        Slot& slot = slots_[watch.slot_];
        slot = {nullptr, slot.generation + 1, std::exchange(first_free_slot_, watch.slot_)};
        --watch_count_;
        // So that they give back their descriptors.
        if (watch_count_ == 0) wake_sleepers();
        if (idle()) kick();
    }
    watch.owner_.release();
}

int Service::post(Task& task, base::Time time) {
    const guest::Lock lock(mutex_);
    const bool drives = task.kind_ == Task::Kind::driver;
    if (const int result = drives ? ensure_running() : 0; result < 0) return result;
    if (!base::List<Task>::linked(task)) {
        task.owner_.retain();
        drivers_ += drives ? 1 : 0;
    } else if (task.time_ <= time) {
        return 0;
    }
    base::List<Task>::remove(task);
    // A task that keeps posting itself must not starve timers that are due.
    task.time_ = std::max(time, base::now());
    tasks_.insert_sorted(task, [](const Task& a, const Task& b) { return a.time_ < b.time_; });
    if (task.time_ < wakes_by_) kick();
    return 0;
}

void Service::unlist(Task& task) {
    base::List<Task>::remove(task);
    drivers_ -= task.kind_ == Task::Kind::driver ? 1 : 0;
}

void Service::cancel(Task& task) {
    {
        const guest::Lock lock(mutex_);
        if (!base::List<Task>::linked(task)) return;
        unlist(task);
        if (idle()) kick();
    }
    task.owner_.release();
}

void Service::renumber(int from, int to) {
    const guest::Lock lock(mutex_);
    if (!running_) return;
    for (const Slot& slot : slots_) {
        if (slot.watch == nullptr || slot.watch->fd_ != from) continue;
        control(EPOLL_CTL_DEL, *slot.watch);
        __atomic_store_n(&slot.watch->fd_, to, __ATOMIC_RELAXED);
        control(EPOLL_CTL_ADD, *slot.watch);
    }
    if (to == inbox_.get()) {
        epoll_control(epoll_, EPOLL_CTL_DEL, from, 0, 0);
        epoll_control(epoll_, EPOLL_CTL_ADD, to, led_ ? 0U : EPOLLIN, inbox_key);
    }
    // ppoll looks its numbers up again each time it wakes, so have the sleepers start afresh.
    wake_sleepers();
    if (led_ || bells_led_ || !lent_wakers_.empty()) base::nap(2ms);
}

void Service::dispatch(std::uint64_t key, std::uint32_t events) {
    Watch* watch = nullptr;
    base::Ref<base::RefCounted> owner;
    {
        const guest::Lock lock(mutex_);
        const Slot& slot = slots_[static_cast<std::uint32_t>(key)];
        if (slot.generation != key >> 32 || slot.watch == nullptr) return;
        watch = slot.watch;
        owner = base::Ref<base::RefCounted>(&watch->owner_);
    }
    run_callback([&] { watch->callback_(events); });
}

int Service::run_due_tasks() {
    for (int round = 0; round < batch; ++round) {
        Task* task = nullptr;
        {
            const guest::Lock lock(mutex_);
            task = tasks_.front();
            wakes_by_ = task == nullptr || idle() ? base::never : task->time_;
            if (idle()) return dismissals_ != 0 ? 0 : idle_grace_ms;
            if (task == nullptr) return -1;
            const base::Duration left = task->time_ - base::now();
            if (left > 0s) {
                return static_cast<int>(
                    std::chrono::ceil<std::chrono::milliseconds>(std::min<base::Duration>(left, 1h))
                        .count());
            }
            unlist(*task);
        }
        const auto owner = base::Ref<base::RefCounted>::adopt(&task->owner_);
        run_callback(task->callback_);
    }
    return 0;
}

bool Service::retire_if_idle() {
    const guest::Lock pump_lock(pump_mutex_);
    const guest::Lock lock(mutex_);
    if (!idle()) return false;
    running_ = false;
    close_descriptors();
    return true;
}

void Service::run() {
    guest::this_thread.is_service = true;
    thread_id_ = sys::call_int(SYS_gettid);
    sys::call(SYS_prctl, PR_SET_NAME, "rspreload");
    for (;;) {
        const int timeout = run_due_tasks();
        epoll_event events[batch];
        const int count =
            sys::call_int(SYS_epoll_pwait, epoll_.get(), events, batch, timeout, nullptr, 0);
        if (count == 0 && retire_if_idle()) return;
        for (int i = 0; i < count; ++i) {
            const std::uint64_t key = events[i].data.u64;
            if (key == kick_key) {
                const guest::Lock lock(mutex_);
                kick_.drain();
                kicked_ = false;
            } else if (key == inbox_key) {
                pump(inbox_);
            } else {
                dispatch(key, events[i].events);
            }
        }
    }
}

// Not by pthread_join, which returns while the kernel still counts the thread.
bool Service::is_gone() {
    const guest::Lock lock(mutex_);
    if (running_ || !lent_wakers_.empty()) return false;
    if (thread_id_ != 0 && sys::call(SYS_tgkill, guest::process_id(), thread_id_.load(), 0) < 0)
        thread_id_ = 0;
    return thread_id_ == 0;
}

int Watch::start(int fd, std::uint32_t events, Queue queue) {
    return Service::get().start(*this, fd, events, queue);
}

void Watch::stop() {
    if (started()) Service::get().stop(*this);
}

int Task::post_at(base::Time time) {
    return Service::get().post(*this, time);
}

void Task::cancel() {
    Service::get().cancel(*this);
}

bool pump_inbox() {
    return Service::running() && Service::get().pump_what_is_due();
}

[[gnu::hot]] void process_may_end() {
    ++endings.get();
}

// The caller may have counted none, as in the child of daemon().
void process_goes_on() {
    unsigned count = endings.get();
    while (count != 0 && !endings->compare_exchange_weak(count, count - 1)) {
    }
}

[[gnu::hot]] bool takes_new_work() {
    return !(endings.exists() && endings.get() != 0) && !Service::is_dismissed();
}

Dismissal::Dismissal() : service_(Service::get()) {
    const guest::Lock lock(service_.mutex_);
    ++service_.dismissals_;
    service_.kick();
}

Dismissal::~Dismissal() {
    --service_.dismissals_;
}

bool Dismissal::await(base::Time deadline) const {
    while (!service_.is_gone()) {
        if (base::now() >= deadline) return false;
        base::nap(100us);
    }
    return true;
}

}  // namespace rs::reactor
