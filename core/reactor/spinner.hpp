// What a wait does before it sleeps, and how often a busy thread looks at the inbox.
#pragma once

#include <cstdint>

#include "core/base/clock.hpp"
#include "core/reactor/yield_allowance.hpp"

namespace rs::reactor {

// How soon what a waiter wants may come. Among several sockets the greatest counts, since a spin
// for one peer would hold up another that needs this CPU.
enum class Prospect : std::uint8_t {
    none,               // not before a sleep would be over
    quick_on_same_cpu,  // as same_cpu, but on two CPUs each would answer within the other's spin
    other_cpu,          // at any moment
    same_cpu,           // the peer last ran on this CPU, so only once it has been given up
};

// How yields have fared. A fresh one is all zeros, and any value only costs speed.
struct YieldRecord {
    struct alignas(64) Cpu {
        std::atomic<base::Time> last_yield;  // many short turns are no lost slice
    };
    YieldAllowance allowance;
    Cpu cpus[63]{};  // so that the whole is one page
};

// So that processes related by fork take turns as threads do. `shared` is never freed.
void keep_yields_in(YieldRecord& shared);

// One wait. It spins for a moment, and then yields, which costs other threads nothing. Each
// thread's budgets are restored by a wait that they covered, and halved by any other, so an idle
// program stops spinning.
class Spinner {
public:
    Spinner() = default;
    ~Spinner();
    Spinner(const Spinner&) = delete;
    Spinner& operator=(const Spinner&) = delete;

    // Pauses briefly. False once it is time to sleep.
    bool again(base::Time deadline, Prospect prospect);
    // The time, as of a recent again().
    [[nodiscard]] base::Time recently() const { return recently_; }

    // Whether this thread mostly waits again sooner than it could be switched back in.
    static bool is_quick();
    // Whether neither spins nor yields have lately spared this thread a sleep.
    static bool only_sleeps(base::Time time);

    // This thread has just looked for something that kernel threads produce, and they may need its
    // processor. So its next pause is a yield, and `patience` lengthens the default budget.
    static void awaits_kernel_threads(base::Duration patience);
    // The same thread will not wait, and its program may be about to look again: one such yield.
    // Returns whether it did.
    static bool let_kernel_threads_run();

private:
    enum class Stage : std::uint8_t {
        fresh,
        spinning,
        yielding,
        spinning_on,  // because yields would lose time slices
        over,
    };

    Stage first_stage(base::Time deadline, Prospect prospect);
    [[nodiscard]] bool may_spin(Prospect prospect) const;
    Stage stop_spinning(Prospect prospect);
    Stage yield();
    void keep_score(bool was_long) const;
    [[nodiscard]] base::Duration budget() const;
    [[nodiscard]] bool cpu_is_wanted() const { return shares_cpu_ || switches_ != 0; }

    base::Duration patience_{};
    base::Duration given_away_{};
    base::Time start_{};
    base::Time recently_{};
    unsigned rounds_ = 0;
    unsigned switches_ = 0;
    Stage stage_ = Stage::fresh;
    bool shares_cpu_ = false;
    bool found_nobody_ = false;  // a yield did
};

// Whether a thread is so busy with lanes that it looks at the inbox only now and then.
class InboxPace {
public:
    static bool busy();
    static void end_streak();
    static void lanes_answered();
    // True at most once in an interval.
    static bool due(base::Time time);
};

}  // namespace rs::reactor
