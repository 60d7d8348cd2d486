#include "core/shm/links.hpp"

#include "core/guest/fork.hpp"

namespace rs::shm {

Links& Links::get() {
    static constinit guest::PerProcess<Links> links;
    return links.get();
}

void Links::add(Link& link) {
    const guest::Lock lock(mutex_);
    open_.push_back(link);
}

void Links::remove(Link& link) {
    set_warm(link, false);
    const guest::Lock lock(mutex_);
    open_.remove(link);
}

void Links::set_warm(Link& link, bool warm) {
    const guest::Lock lock(mutex_);
    if (warm == warm_.linked(link)) return;
    if (warm) {
        // After the metronome, so as to be settled before it.
        guest::enrol(*this);
        warm_.push_back(link);
        ++warm_count;
    } else {
        warm_.remove(link);
        --warm_count;
    }
}

base::Ref<Link> Links::find(const PeerProcess& peer, std::uint64_t id) {
    const guest::Lock lock(mutex_);
    for (Link& link : open_) {
        // A process may be linked to itself, and then holds both ends.
        if (link.peer() == peer &&
            (id == 0 ? link.side() == 0 : link.id() == id && link.side() == 1))
            return base::Ref<Link>(&link);
    }
    return {};
}

void Links::settle(Occasion occasion) {
    if (occasion != Occasion::vacate) return;
    // Bounded, since other threads may warm them again.
    for (unsigned left = warm_count; left != 0; --left) {
        for (const base::Ref<Link>& link : warm([](Link& /*link*/) { return true; }))
            link->drop_spares();
    }
}

}  // namespace rs::shm
