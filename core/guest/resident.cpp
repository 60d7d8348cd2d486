#include "core/guest/resident.hpp"

#include "core/guest/fork.hpp"

namespace rs::guest {
namespace {

struct Residents {
    Mutex mutex;
    base::List<Resident> list;  // only ever grows
    std::atomic<unsigned> count{0};
};

constinit PerProcess<Residents> residents;

}  // namespace

void enrol(Resident& resident) {
    const Lock lock(residents->mutex);
    if (base::List<Resident>::linked(resident)) return;
    residents->list.push_back(resident);
    ++residents->count;
}

[[gnu::hot]] void settle_residents(Resident::Occasion occasion) {
    if (!residents.exists()) return;
    // The latest first: it may rest on the earlier ones.
    const auto at = [](unsigned index) {
        const Lock lock(residents->mutex);
        auto position = residents->list.begin();
        while (index-- != 0) ++position;
        return &*position;
    };
    for (unsigned index = residents->count; index != 0; --index) at(index - 1)->settle(occasion);
}

}  // namespace rs::guest
