#include "core/os/service.hpp"

#include "core/os/service_loop.hpp"

namespace rs::os {
namespace {

struct Residents {
    Mutex mutex;
    List<Resident> list;  // only ever grows
    unsigned count = 0;
};

constinit PerProcess<Residents> residents;

}  // namespace

int Watch::start(int fd, std::uint32_t events, Queue queue) {
    return Service::get().start(*this, fd, events, queue);
}

void Watch::stop() {
    if (started()) Service::get().stop(*this);
}

int Task::post_at(Time time) {
    return Service::get().post(*this, time);
}

void Task::cancel() {
    Service::get().cancel(*this);
}

bool pump_inbox() {
    return Service::running() && Service::get().pump_what_is_due();
}

bool join_service(Time deadline) {
    return Service::get().join(deadline);
}

void enrol(Resident& resident) {
    const Lock lock(residents->mutex);
    if (List<Resident>::linked(resident)) return;
    residents->list.push_back(resident);
    ++residents->count;
}

void settle_residents(Resident::Occasion occasion) {
    if (!residents.exists()) return;
    // The latest first: it may rest on the earlier ones.
    const auto at = [](unsigned index) {
        const Lock lock(residents->mutex);
        auto position = residents->list.begin();
        while (index-- != 0) ++position;
        return &*position;
    };
    for (unsigned index = __atomic_load_n(&residents->count, __ATOMIC_RELAXED); index != 0;
         --index) {
        at(index - 1)->settle(occasion);
    }
}

}  // namespace rs::os
