// This process's open links.
#pragma once

#include <boost/container/static_vector.hpp>

#include "core/base/tuning.hpp"
#include "core/shm/link.hpp"

namespace rs::shm {

// A link is warm while lanes come and go on it. All methods may be called under a link's
// lock.
class Links final : private guest::Resident {
public:
    using Some = boost::container::static_vector<base::Ref<Link>, tuning::most_links_asked>;

    static Links& get();
    static bool any_warm() { return warm_count.load(std::memory_order_relaxed) != 0; }

    void add(Link& link);
    void remove(Link& link);
    void set_warm(Link& link, bool warm);
    reactor::Metronome& expiry() { return expiry_; }

    // An open link to this process: with id 0, one that we offered; else that one, which it
    // offered.
    base::Ref<Link> find(const PeerProcess& peer, std::uint64_t id);

    // The first few warm links that `wanted` accepts. It may look only at their shared memory.
    template <typename Wanted>
    Some warm(Wanted wanted) {
        Some found;
        const guest::Lock lock(mutex_);
        std::size_t seen = 0;
        for (Link& link : warm_) {
            if (found.size() == Some::capacity() || seen++ == tuning::most_links_heard) break;
            if (wanted(link)) found.emplace_back(&link);
        }
        return found;
    }

    Links() { warm_count = 0; }

private:
    void settle(Occasion occasion) override;

    static inline constinit std::atomic<unsigned> warm_count{0};

    guest::Mutex mutex_;  // inside a link's
    base::List<Link, Open> open_;
    base::List<Link, Warm> warm_;
    reactor::Metronome expiry_{tuning::spare_time};
};

}  // namespace rs::shm
