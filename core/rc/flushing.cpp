#include "core/rc/flushing.hpp"

#include "core/base/futex.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/resident.hpp"
#include "core/reactor/service.hpp"
#include "core/status/log.hpp"

namespace rs::rc::flushing {
namespace {

class Flushes final : public guest::Resident {
public:
    void settle(Occasion occasion) override {
        if (occasion != Occasion::exit) return;
        progress_time = base::now();
        while (const std::uint32_t left = count) {
            const base::Duration wait = progress_time.load() + patience - base::now();
            if (wait <= base::Duration::zero()) {
                status::log_warning("%u RDMA connections are reset: their peers take no more bytes",
                                    left);
                return;
            }
            const timespec timeout = base::to_timespec(wait);
            base::futex_wait(&count, left, &timeout);
        }
    }

    std::atomic<std::uint32_t> count{0};
    std::atomic<base::Time> progress_time{};
};
constinit guest::PerProcess<Flushes> flushes;

}  // namespace

void begin() {
    ++flushes->count;
}

void made_progress() {
    flushes->progress_time = base::now();
}

void end() {
    if (--flushes->count == 0) base::futex_wake(&flushes->count);
}

void enrol() {
    guest::enrol(flushes.get());
}

}  // namespace rs::rc::flushing
