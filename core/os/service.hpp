// The service thread, and the descriptors and timers that it looks after.
//
// It has every signal blocked, starts with the first Watch or Task, and ends soon after the last.
// Callbacks run with no lock held and with a reference to their owner. One may still run, once,
// after stop() or cancel(), which never wait. Every method may be called under any lock.
#pragma once

#include <cstdint>
#include <functional>

#include "core/os/clock.hpp"
#include "core/os/list.hpp"
#include "core/os/ref.hpp"

namespace rs::os {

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

    Watch(RefCounted& owner, Callback callback) : owner_(owner), callback_(std::move(callback)) {}
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

    // `events` are epoll's. Returns 0 or -errno. Stop before closing the descriptor.
    int start(int fd, std::uint32_t events, Queue queue);
    // The caller must hold a reference to the owner.
    void stop();
    [[nodiscard]] bool started() const { return __atomic_load_n(&fd_, __ATOMIC_RELAXED) >= 0; }

private:
    friend class Service;

    RefCounted& owner_;
    Callback callback_;
    int fd_ = -1;
    std::uint32_t events_ = 0;
    std::uint32_t slot_ = 0;
    Queue queue_ = Queue::service;
};

// Work for the service thread, now or later. Keeps its owner alive while pending.
class Task : public ListNode<> {
public:
    using Callback = std::function<void()>;

    Task(RefCounted& owner, Callback callback) : owner_(owner), callback_(std::move(callback)) {}
    Task(const Task&) = delete;
    Task& operator=(const Task&) = delete;

    // A pending task keeps the earlier of its two times. These fail, with -errno, only when the
    // thread has to be started and cannot be: never while any Watch is started, nor in a callback.
    int post() { return post_at(Time::min()); }
    int post_after(Duration delay) { return post_at(now() + delay); }
    int post_at(Time time);
    // The caller must hold a reference to the owner.
    void cancel();

private:
    friend class Service;

    RefCounted& owner_;
    Callback callback_;
    Time time_{};
};

// Runs the inbox callbacks that are due, or waits for the thread that is running them. Returns
// whether there may have been any. Call with no lock held.
bool pump_inbox();

// Waits until nothing is watched or pending, then until the thread is gone. False on a time-out.
bool join_service(Time deadline);

// Something that holds the service thread or internal descriptors outside any socket: a cache, or
// a connection that is still flushing after its close. Enrol a static one when it first does.
class Resident : public ListNode<> {
public:
    enum class Occasion : std::uint8_t {
        exit,   // the process is about to exit or exec: deliver what the program has written
        vacate  // the program needs our descriptors or a single thread: drop what can be dropped
    };
    // Runs on a program thread with no lock held, after the sockets have been dealt with. May wait.
    virtual void settle(Occasion occasion) = 0;

protected:
    ~Resident() = default;
};

// Enrolling twice is harmless. A forked child starts with none, so keep them in a PerProcess.
void enrol(Resident& resident);
void settle_residents(Resident::Occasion occasion);

}  // namespace rs::os
