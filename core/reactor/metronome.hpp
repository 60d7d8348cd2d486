#pragma once

#include "core/guest/mutex.hpp"
#include "core/guest/resident.hpp"
#include "core/reactor/service.hpp"

namespace rs::reactor {

// One timer for any number of callers, at the multiples of a period. Unlike a Task, joining and
// leaving it take a constant time, and do not wake the service thread. Keep it in a PerProcess.
class Metronome : public base::RefCounted, private guest::Resident {
public:
    // Is called back once, on the service thread, as a Task is.
    class Beat : public base::ListNode<Beat> {
    public:
        Beat(base::RefCounted& owner, Task::Callback callback)
            : owner_(owner), callback_(std::move(callback)) {}

    private:
        friend class Metronome;

        base::RefCounted& owner_;
        Task::Callback callback_;
    };

    explicit Metronome(base::Duration period) : period_(period) {}

    // Both may be called under any lock. A Beat belongs to one metronome.
    void post(Beat& beat);
    // The caller must hold a reference to the owner.
    void cancel(Beat& beat);

private:
    void strike();
    void settle(Occasion occasion) override;

    const base::Duration period_;
    guest::Mutex mutex_;  // only the service's locks are taken inside it
    base::List<Beat, Beat> waiting_;
    bool running_ = false;
    Task task_{*this, [this] { strike(); }};
};

}  // namespace rs::reactor
