#include "core/rc/flushing.hpp"

#include "core/os/fork.hpp"
#include "core/os/futex.hpp"
#include "core/os/log.hpp"
#include "core/os/service.hpp"

namespace rs::rc::flushing {
namespace {

constexpr auto patience = std::chrono::seconds(10);

class Flushes final : public os::Resident {
public:
    void settle(Occasion occasion) override {
        if (occasion != Occasion::exit) return;
        progress_time = os::now();
        while (const std::uint32_t left = count) {
            const os::Duration wait = progress_time.load() + patience - os::now();
            if (wait <= os::Duration::zero()) {
                os::log_warning("%u RDMA connections are reset: their peers take no more bytes",
                                left);
                return;
            }
            const timespec timeout = os::to_timespec(wait);
            os::futex_wait(&count, left, &timeout);
        }
    }

    std::atomic<std::uint32_t> count{0};
    std::atomic<os::Time> progress_time{};
};
constinit os::PerProcess<Flushes> flushes;

}  // namespace

void begin() {
    ++flushes->count;
}

void made_progress() {
    flushes->progress_time = os::now();
}

void end() {
    if (--flushes->count == 0) os::futex_wake(&flushes->count);
}

void enrol() {
    os::enrol(flushes.get());
}

}  // namespace rs::rc::flushing
