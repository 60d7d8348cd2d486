// How the program's own threads take the inbox's events in the service thread's place.
#include <poll.h>

#include <memory>

#include "core/base/sys.hpp"
#include "core/reactor/service_loop.hpp"

namespace rs::reactor {

bool Service::take_lead() {
    if (led_.load(std::memory_order_relaxed)) return false;
    const guest::Lock lock(mutex_);
    if (led_ || !running_ || watch_count_ == 0) return false;
    led_ = true;
    epoll_control(epoll_, EPOLL_CTL_MOD, inbox_.get(), 0, inbox_key);
    return true;
}

void Service::give_up_lead() {
    const guest::Lock lock(mutex_);
    epoll_control(epoll_, EPOLL_CTL_MOD, inbox_.get(), EPOLLIN, inbox_key);
    led_ = false;
    if (idle()) kick();
}

Waker* Service::borrow_waker() {
    const guest::Lock lock(mutex_);
    if (!running_) return nullptr;
    Waker* waker = free_wakers_.pop_front();
    if (waker == nullptr) {
        std::unique_ptr<Waker> fresh(new (std::nothrow) Waker);
        if (!fresh || fresh->open() < 0) return nullptr;
        waker = fresh.release();
    }
    lent_wakers_.push_back(*waker);
    return waker;
}

void Service::return_waker(Waker& waker) {
    const guest::Lock lock(mutex_);
    base::List<Waker>::remove(waker);
    if (running_) {
        free_wakers_.push_back(waker);
    } else {
        delete &waker;
    }
}

void Service::wake_sleepers() {
    for (const Waker& waker : lent_wakers_) waker.ring();
    if (bells_led_) bell_waker_.ring();
}

const Waker* Service::take_bells() {
    if (bells_led_.load(std::memory_order_relaxed)) return nullptr;
    const guest::Lock lock(mutex_);
    if (bells_led_ || !running_ || watch_count_ == 0) return nullptr;
    bells_led_ = true;
    return &bell_waker_;
}

void Service::answer_bells(std::span<const epoll_event> events) {
    const guest::Lock lock(pump_mutex_);
    pumping_ = true;
    for (const epoll_event& event : events) {
        if (event.data.u64 == kick_key) {
            bell_waker_.drain();
        } else {
            dispatch(event.data.u64, event.events);
        }
    }
    pumping_ = false;
}

void Service::give_up_bells(bool answered) {
    if (!answered) pump(bells_);
    const guest::Lock lock(mutex_);
    bells_led_ = false;
    if (idle()) kick();
}

void Service::pump(const guest::Fd& epoll) {
    const guest::Lock lock(pump_mutex_);
    if (!running_) return;
    pumping_ = true;
    epoll_event events[batch];
    // Bounded, so that a flood cannot keep a program thread here.
    for (int round = 0, count = batch; count == batch && round < 16; ++round) {
        count = sys::call_int(SYS_epoll_pwait, epoll.get(), events, batch, 0, nullptr, 0);
        for (int i = 0; i < count; ++i) {
            if (events[i].data.u64 != kick_key) dispatch(events[i].data.u64, events[i].events);
        }
    }
    pumping_ = false;
}

bool Service::pump_what_is_due() {
    // In this order: an event is in a set, or else in the hands of a thread that is pumping.
    pollfd sets[] = {{inbox_.get(), POLLIN, 0}, {bells_.get(), POLLIN, 0}};
    const timespec at_once{};
    if (sys::call(SYS_ppoll, sets, bells_led_ ? 2 : 1, &at_once, nullptr, 0) == 0 && !pumping_)
        return false;
    if (sets[1].revents != 0) pump(bells_);
    pump(inbox_);
    return true;
}

}  // namespace rs::reactor
