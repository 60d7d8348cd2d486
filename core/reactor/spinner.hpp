// How long a wait spins before it sleeps, and how often a busy thread looks at the kernel.
#pragma once

#include "core/base/clock.hpp"

namespace rs::reactor {

// One wait. Each thread's budget is restored by a wait that spinning covered or would have
// covered, and halved by any other, so an idle program stops spinning.
class Spinner {
public:
    Spinner() = default;
    ~Spinner();
    Spinner(const Spinner&) = delete;
    Spinner& operator=(const Spinner&) = delete;

    // Pauses briefly. False once it is time to sleep.
    bool again(base::Time deadline);
    // The time, as of a recent again().
    [[nodiscard]] base::Time recently() const { return recently_; }

    // This thread has just looked for something that kernel threads produce, and they may need its
    // processor. So its next pause is a yield, and `patience` lengthens the default budget.
    static void awaits_kernel_threads(base::Duration patience);

private:
    void yield();

    base::Duration patience_{};
    base::Time start_{};
    base::Time recently_{};
    unsigned rounds_ = 0;
    bool exhausted_ = false;
};

// A system call costs more than a message on a lane. So a thread whose recent waits were all
// answered by lanes looks at kernel descriptors only every few tens of microseconds.
class KernelPace {
public:
    static bool busy();
    static bool due(base::Time time);
    static void looked(bool found_something);
    static void lanes_answered();
    // True at most once in an interval.
    static bool inbox_due();
};

}  // namespace rs::reactor
