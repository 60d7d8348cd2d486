// The service thread, and the descriptors and timers that it looks after.
//
// It has every signal blocked, starts with the first Watch or Task, and ends soon after the last.
// Callbacks run with no lock held and with a reference to their owner. One may still run, once,
// after stop() or cancel(), which never wait. Every method may be called under any lock.
#pragma once

#include <cstdint>
#include <functional>

#include "core/base/clock.hpp"
#include "core/base/list.hpp"
#include "core/base/ref.hpp"

namespace rs::reactor {

class Service;

// Calls back when a descriptor is ready. Keeps its owner alive while started.
class Watch {
public:
    enum class Queue : std::uint8_t {
        // Runs on the service thread: set-up, tear-down, anything that calls malloc.
        service,
        // Runs on a program thread that is waiting, if there is one, which saves it a hop; else on
        // the service thread. One callback at a time.
        inbox,
        // The same, for doorbells and completion channels: EPOLLIN only, and it may be spurious.
        // Sleeper::sleep_for_bell() hears these first.
        bell,
    };
    using Callback = std::function<void(std::uint32_t epoll_events)>;

    Watch(base::RefCounted& owner, Callback callback)
        : owner_(owner), callback_(std::move(callback)) {}
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

    // `events` are epoll's. Returns 0 or -errno. Stop before closing the descriptor.
    int start(int fd, std::uint32_t events, Queue queue);
    // The caller must hold a reference to the owner.
    void stop();
    [[nodiscard]] bool started() const { return __atomic_load_n(&fd_, __ATOMIC_RELAXED) >= 0; }

private:
    friend class Service;

    base::RefCounted& owner_;
    Callback callback_;
    int fd_ = -1;
    std::uint32_t events_ = 0;
    std::uint32_t slot_ = 0;
    Queue queue_ = Queue::service;
};

// Work for the service thread, now or later. Keeps its owner alive while pending.
class Task : public base::ListNode<> {
public:
    using Callback = std::function<void()>;

    // A passenger neither starts the thread nor keeps it, and stays pending while there is none.
    enum class Kind : std::uint8_t { driver, passenger };

    Task(base::RefCounted& owner, Callback callback, Kind kind = Kind::driver)
        : owner_(owner), callback_(std::move(callback)), kind_(kind) {}
    Task(const Task&) = delete;
    Task& operator=(const Task&) = delete;

    // A pending task keeps the earlier of its two times. These fail, with -errno, only when the
    // thread has to be started and cannot be: never while any Watch is started, nor in a callback.
    int post() { return post_at(base::Time::min()); }
    int post_after(base::Duration delay) { return post_at(base::now() + delay); }
    int post_at(base::Time time);
    // The caller must hold a reference to the owner.
    void cancel();

private:
    friend class Service;

    base::RefCounted& owner_;
    Callback callback_;
    base::Time time_{};
    Kind kind_;
};

// Runs the inbox callbacks that are due, or waits for the thread that is running them. Returns
// whether there may have been any. Call with no lock held.
bool pump_inbox();

// Around an exit or exec, which ends the thread at a moment that nobody here chooses.
void process_may_end();
void process_goes_on();
// False then, and during a Dismissal. No lane may begin, since none would be handed over.
bool takes_new_work();

// While one exists, the thread ends as soon as nothing is watched or pending.
class Dismissal {
public:
    Dismissal();
    ~Dismissal();
    Dismissal(const Dismissal&) = delete;
    Dismissal& operator=(const Dismissal&) = delete;

    // Until the thread is gone. False on a time-out.
    bool await(base::Time deadline) const;

private:
    Service& service_;
};

}  // namespace rs::reactor
