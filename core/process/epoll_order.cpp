// The order between an epoll set's lanes and the descriptors that the kernel answers.
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "core/base/tuning.hpp"
#include "core/process/epoll_set.hpp"

namespace rs::process {

// The kernel does not say since when its own have been ready. A lane is the quicker way, so a
// peer's later write to one is the likelier to have caught up, and the kernel's go first. But TCP
// knows to within a tick when its bytes came, which settles it for a lane that has waited long.
void EpollSet::interleave(std::span<epoll_event> events, std::size_t kernel_count,
                          base::Time time) try {
    std::unordered_map<std::uint64_t, Report*> by_data;
    std::vector<Report> reports(events.size());
    for (unsigned place = 0; place < events.size(); ++place) {
        reports[place] = {{}, place, events[place], nullptr};
        by_data[events[place].data.u64] = &reports[place];
    }
    {
        const guest::Lock lock(mutex());
        for_each_member([&](EpollMember& member) {
            const guest::Lock socket_lock(member.socket().mutex());
            const auto found = by_data.find(member.data());
            if (found == by_data.end()) return;
            Report& report = *found->second;
            if (report.place >= kernel_count) {
                report.since = member.ready_since();
            } else if (report.event.events == EPOLLIN && member.in_kernel()) {
                report.since = member.socket().arrival(time).value_or(base::Time{});
            }
        });
    }
    // Each kind keeps its own order.
    for (std::size_t place = 1; place < reports.size(); ++place) {
        if (place != kernel_count)
            reports[place].since = std::max(reports[place].since, reports[place - 1].since);
    }
    std::sort(reports.begin(), reports.end());
    std::ranges::transform(reports, events.begin(), &Report::event);
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the order stays as it is.
}

bool EpollSet::is_worth_interleaving(base::Duration waited) const {
    return has_quiet_connections() &&
           waited > tuning::shortest_jiffy + member_count_.load() * tuning::order_patience;
}

}  // namespace rs::process
