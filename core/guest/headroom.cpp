#include "core/guest/headroom.hpp"

#include <algorithm>
#include <atomic>
#include <new>

#include "core/base/tuning.hpp"
#include "core/guest/cgroups.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/small_file.hpp"

namespace rs::guest {
namespace {

// A race between threads costs a look more or less.
struct Findings {
    std::atomic<std::int64_t> allowance{tuning::first_allowance};  // until the next look
    std::atomic<base::Time> looked_at{};
    std::atomic<bool> had_too_little{false};
    std::atomic<base::Time> tasks_known_until{};
    std::atomic<bool> has_spare_task{false};
};
constinit PerProcess<Findings> findings;

// The first after `key` in a file of the kernel's.
std::optional<std::uint64_t> figure_in(const char* path, std::string_view key) {
    std::optional<std::uint64_t> figure;
    for_each_line(path, [&](std::string_view line) {
        if (line.starts_with(key)) figure = number_after(line, key, 10);
    });
    return figure;
}

std::uint64_t spare_memory(std::uint64_t wanted) try {
    char buffer[128];
    std::string_view text = read_file("/proc/meminfo", buffer);
    const std::optional<std::uint64_t> total = number_after(text, "MemTotal:", 10);
    const std::optional<std::uint64_t> available = number_after(text, "MemAvailable:", 10);
    if (total && available)
        wanted = std::min(wanted, beyond_reserve(*available << 10, *total << 10));
    return Cgroups().spare_memory(wanted);
} catch (const std::bad_alloc&) {
    return 0;
}

bool has_spare_task() try {
    return !Cgroups().is_short_of_tasks() || figure_in("/proc/self/status", "Threads:\t") != 1;
} catch (const std::bad_alloc&) {
    return false;
}

}  // namespace

bool can_spare_memory(std::size_t size) {
    Findings& known = findings.get();
    const auto wanted = static_cast<std::int64_t>(size);
    const base::Duration age = base::now() - known.looked_at.load();
    if (age > tuning::quota_interval && known.allowance > tuning::first_allowance)
        known.allowance = tuning::first_allowance;
    if (known.allowance.fetch_sub(wanted) >= wanted) return true;
    if (known.had_too_little && age < tuning::tick) return false;
    // A send must not wait, so the look is left to the next.
    if (DescriptorCreation::would_wait()) return true;
    // Other processes may be looking at the same memory.
    const std::uint64_t spare = spare_memory(tuning::spare_part * size + tuning::ample_memory);
    const auto share = static_cast<std::int64_t>(
        std::min(spare / tuning::spare_part,
                 size + std::max(tuning::usual_allowance, spare / tuning::crowd_of_lookers)));
    known.allowance = share - wanted;
    known.had_too_little = share < wanted;
    known.looked_at = base::now();
    return share >= wanted;
}

bool can_spare_thread() {
    Findings& known = findings.get();
    if (const base::Time time = base::now(); time >= known.tasks_known_until.load()) {
        known.has_spare_task = has_spare_task();
        known.tasks_known_until = time + tuning::quota_interval;
    }
    return known.has_spare_task;
}

}  // namespace rs::guest
