// The machinery behind service.hpp, for core/reactor alone.
#pragma once

#include <sys/epoll.h>

#include <atomic>
#include <span>
#include <vector>

#include "core/guest/fd.hpp"
#include "core/guest/fork.hpp"
#include "core/reactor/epoll_control.hpp"
#include "core/reactor/service.hpp"
#include "core/reactor/waker.hpp"

namespace rs::reactor {

class Service {
public:
    static Service& get() { return instance.get(); }
    static bool running() { return instance.exists() && instance->running_; }

    int start(Watch& watch, int fd, std::uint32_t events, Watch::Queue queue);
    void stop(Watch& watch);
    int post(Task& task, base::Time time);
    void cancel(Task& task);
    // An internal descriptor has a new number. The old one is still open.
    void renumber(int from, int to);

    // One sleeping program thread at a time watches the inbox in the service thread's place.
    bool take_lead();
    void give_up_lead();
    [[nodiscard]] int inbox_fd() const { return inbox_.get(); }
    void pump() { pump(inbox_); }
    bool pump_what_is_due();

    // Another may wait in a set of the bells alone, and the inbox then hears nothing of them. That
    // needs no system call before or after. It gets what wakes it there, or null.
    const Waker* take_bells();
    [[nodiscard]] int bells_fd() const { return bells_.get(); }
    void answer_bells(std::span<const epoll_event> events);
    void give_up_bells(bool answered);

    static bool is_dismissed() { return instance.exists() && get().dismissals_ != 0; }

    // Null if none can be made.
    Waker* borrow_waker();
    void return_waker(Waker& waker);

private:
    friend class Dismissal;

    struct Slot {
        Watch* watch;
        std::uint32_t generation;
        std::uint32_t next_free;
    };

    static constexpr std::uint64_t kick_key = ~0ULL;
    static constexpr std::uint64_t inbox_key = ~1ULL;
    static constexpr int batch = 32;  // of events, also on a program's stack

    static constinit guest::PerProcess<Service> instance;

    int ensure_running();
    int start_thread();
    void close_descriptors();
    void run();
    void pump(const guest::Fd& epoll);
    void dispatch(std::uint64_t key, std::uint32_t events);
    // Returns how long to sleep, in milliseconds, or -1.
    int run_due_tasks();
    void unlist(Task& task);
    bool retire_if_idle();
    bool is_gone();
    [[nodiscard]] bool idle() const {
        return watch_count_ == 0 && drivers_ == 0 && !led_ && !bells_led_;
    }
    int control(int operation, const Watch& watch);
    void kick();
    void wake_sleepers();

    guest::Mutex pump_mutex_;  // outside every other lock
    guest::Mutex mutex_;       // guards the rest; only the locks of fd.hpp are taken inside it
    std::atomic<bool> running_{false};
    std::atomic<bool> pumping_{false};
    std::atomic<bool> led_{false};
    std::atomic<bool> bells_led_{false};
    bool kicked_ = false;
    std::atomic<unsigned> dismissals_{0};
    std::atomic<pid_t> thread_id_{0};
    guest::Fd epoll_;
    guest::Fd inbox_;
    guest::Fd bells_;
    Waker kick_;
    Waker bell_waker_;
    std::vector<Slot> slots_;
    std::uint32_t first_free_slot_ = 0;  // slots_.size() if there is none
    unsigned watch_count_ = 0;
    base::List<Task> tasks_;  // by time
    unsigned drivers_ = 0;    // among them
    base::Time wakes_by_{};   // the thread looks at them again by then, unasked
    base::List<Waker> free_wakers_;
    base::List<Waker> lent_wakers_;
};

}  // namespace rs::reactor
