#include "core/rc/history.hpp"

#include <algorithm>

#include "core/guest/fork.hpp"

namespace rs::rc {
namespace {

using namespace std::chrono_literals;

// By the number of recent stalls. The peer waits much longer for a lane that has failed.
constexpr std::array<base::Duration, 4> rests = {0s, 4s, 16s, 48s};
constexpr base::Duration stall_memory = 5min;

struct Pasts {
    struct Entry {
        std::uint32_t digest = 0;
        std::uint8_t stalls = 0;
        history::Past past;
    };

    Entry& place_of(const LaneName& name) { return entries[name.digest % entries.size()]; }
    Entry& claim(const LaneName& name) {
        Entry& entry = place_of(name);
        if (entry.digest != name.digest) entry = {name.digest, 0, {}};
        return entry;
    }

    guest::Mutex mutex;  // a leaf
    std::array<Entry, 2048> entries;
};
constinit guest::PerProcess<Pasts> pasts;

}  // namespace

void Hosts::add(const base::Address& host, base::Time now) {
    Entry* chosen = entries_.data();
    for (Entry& entry : entries_) {
        if (entry.until < chosen->until) chosen = &entry;
        if (entry.host.same_host(host)) {
            chosen = &entry;
            break;
        }
    }
    *chosen = {host, now + memory_};
}

bool Hosts::contains(const base::Address& host, base::Time now) const {
    return std::any_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
        return entry.until > now && entry.host.same_host(host);
    });
}

void Hosts::remove(const base::Address& host) {
    for (Entry& entry : entries_) {
        if (entry.host.same_host(host)) entry = {};
    }
}

void history::failed(const LaneName& name, bool stalled) {
    const guest::Lock lock(pasts->mutex);
    Pasts::Entry& entry = pasts->claim(name);
    entry.past.failed = true;
    if (!stalled) return;
    const base::Time now = base::now();
    if (now > entry.past.rests_until + stall_memory) entry.stalls = 0;
    entry.past.rests_until = now + rests.at(entry.stalls);
    if (entry.stalls + 1U < rests.size()) ++entry.stalls;
}

void history::starved(const LaneName& name) {
    const guest::Lock lock(pasts->mutex);
    pasts->claim(name).past.starved = true;
}

void history::unheard(const LaneName& name) {
    const guest::Lock lock(pasts->mutex);
    pasts->claim(name).past.unheard = true;
}

void history::recovered(const LaneName& name) {
    const guest::Lock lock(pasts->mutex);
    Pasts::Entry& entry = pasts->place_of(name);
    if (entry.digest == name.digest) entry.past = {.rests_until = entry.past.rests_until};
}

history::Past history::of(const LaneName& name) {
    const guest::Lock lock(pasts->mutex);
    const Pasts::Entry& entry = pasts->place_of(name);
    return entry.digest == name.digest ? entry.past : Past();
}

}  // namespace rs::rc
