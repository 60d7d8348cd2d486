#include "core/os/spinner.hpp"

#include "core/os/log.hpp"
#include "core/os/mutex.hpp"

namespace rs::os {
namespace {

using namespace std::chrono_literals;

constexpr unsigned default_polling_us = 50;
constexpr unsigned rounds_per_clock_read = 8;
constexpr unsigned most_halvings = 8;
constexpr unsigned busy_streak = 16;
constexpr Duration kernel_interval = 40us;

struct Habits {
    unsigned halvings;
    unsigned streak;
    Time last_look;
    Time last_pump;
};

constinit thread_local Habits habits __attribute__((tls_model("initial-exec"))){};

Duration full_budget() {
    return std::chrono::microseconds(
        settings().tunables.polling_time_us.value_or(default_polling_us));
}

}  // namespace

bool Spinner::again(Time deadline) {
    if (exhausted_) return false;
    if (rounds_++ % rounds_per_clock_read == 0) {
        recently_ = now();
        if (rounds_ == 1) start_ = recently_;
        exhausted_ = habits.halvings == most_halvings || recently_ >= deadline ||
                     recently_ - start_ >= full_budget() / (1 << habits.halvings);
    }
    cpu_relax();
    return !exhausted_;
}

Spinner::~Spinner() {
    if (rounds_ == 0) return;
    if (!exhausted_ || now() - start_ < full_budget()) {
        habits.halvings = 0;
    } else if (habits.halvings < most_halvings) {
        ++habits.halvings;
    }
}

bool KernelPace::busy() {
    return habits.streak >= busy_streak;
}

bool KernelPace::due(Time time) {
    return time - habits.last_look >= kernel_interval;
}

void KernelPace::looked(bool found_something) {
    habits.last_look = now();
    if (found_something) habits.streak = 0;
}

bool KernelPace::inbox_due() {
    const Time time = now();
    if (time - habits.last_pump < kernel_interval) return false;
    habits.last_pump = time;
    return true;
}

void KernelPace::lanes_answered() {
    if (habits.streak < busy_streak) ++habits.streak;
}

}  // namespace rs::os
