#include "core/guest/cgroups.hpp"

#include <algorithm>
#include <limits>

#include "core/base/tuning.hpp"
#include "core/guest/small_file.hpp"

namespace rs::guest {
namespace {

constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

std::string_view take_until(std::string_view& text, char separator) {
    const std::string_view first = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(text.size(), first.size() + 1));
    return first;
}

// Empty for "max" and "-1".
std::optional<std::uint64_t> number_at(const std::string& path) {
    return read_number(path.c_str());
}

// What the kernel would drop, and not kill for.
std::uint64_t cache_of(const std::string& group, bool version_2, std::uint64_t limit) {
    // Version 1 lumps cached names with page tables, which would hardly take half of the limit.
    const std::uint64_t kernels =
        version_2 ? 0 : number_at(group + "/memory.kmem.usage_in_bytes").value_or(0);
    std::uint64_t sum = kernels - std::min(kernels, limit / 2);
    for_each_line((group + "/memory.stat").c_str(), [&](std::string_view line) {
        const std::string_view key = take_until(line, ' ');
        if (version_2 ? key == "active_file" || key == "inactive_file" || key == "slab_reclaimable"
                      : key == "total_active_file" || key == "total_inactive_file") {
            sum += number_after(line, "", 10).value_or(0);
        }
    });
    return sum;
}

}  // namespace

Cgroups::Cgroups() : root_("/sys/fs/cgroup") {
    for_each_line("/proc/self/cgroup",
                  [this](std::string_view line) { membership_.append(line) += '\n'; });
}

void Cgroups::for_each_group(const std::string& controller, const Visit& visit) const {
    for (std::string_view lines = membership_; !lines.empty();) {
        std::string_view path = take_until(lines, '\n');
        take_until(path, ':');
        const std::string controllers = "," + std::string(take_until(path, ':')) + ",";
        const bool version_2 = controllers == ",,";
        if (!version_2 && controllers.find("," + controller + ",") == std::string::npos) continue;
        const std::string top = version_2 ? root_ : root_ + "/" + controller;
        // Up to the top, which in a container may be the group itself under another name.
        if (path == "/") path = {};
        for (;; path = path.substr(0, path.rfind('/'))) {
            visit(top + std::string(path), version_2);
            if (!path.starts_with('/')) break;
        }
    }
}

double Cgroups::cpu_quota() const {
    double least = std::numeric_limits<double>::infinity();
    for_each_group("cpu", [&](const std::string& group, bool version_2) {
        char buffer[48];
        std::string_view text =
            read_file((group + (version_2 ? "/cpu.max" : "/cpu.cfs_quota_us")).c_str(), buffer);
        const std::optional<std::uint64_t> quota = number_after(text, "", 10);
        if (!quota) return;
        const std::optional<std::uint64_t> period =
            version_2 ? number_after(text, " ", 10) : number_at(group + "/cpu.cfs_period_us");
        if (period)
            least = std::min(least, static_cast<double>(*quota) / static_cast<double>(*period));
    });
    return least;
}

bool Cgroups::is_short_of_tasks() const {
    bool is_short = false;
    for_each_group("pids", [&](const std::string& group, bool /*version_2*/) {
        if (const std::optional<std::uint64_t> limit = number_at(group + "/pids.max"))
            is_short = is_short || number_at(group + "/pids.current") >= *limit / 2;
    });
    return is_short;
}

std::uint64_t Cgroups::spare_memory(std::uint64_t wanted) const {
    for_each_group("memory", [&](const std::string& group, bool version_2) {
        const auto limit_in = [&](const char* name) {
            return number_at(group + name).value_or(no_limit);
        };
        // Above memory.high a program all but stops.
        const std::uint64_t limit =
            version_2 ? std::min(limit_in("/memory.max"), limit_in("/memory.high"))
                      : limit_in("/memory.limit_in_bytes");
        if (limit >= no_limit / 4) return;
        const std::uint64_t used =
            number_at(group + (version_2 ? "/memory.current" : "/memory.usage_in_bytes"))
                .value_or(0);
        const auto spare_with = [&](std::uint64_t cache) {
            return beyond_reserve(limit + cache - std::min(used, limit + cache), limit);
        };
        if (spare_with(0) < wanted)
            wanted = std::min(wanted, spare_with(cache_of(group, version_2, limit)));
    });
    return wanted;
}

std::uint64_t beyond_reserve(std::uint64_t available, std::uint64_t total) {
    const std::uint64_t reserve = std::min(total / tuning::reserve_part, tuning::largest_reserve);
    return available - std::min(available, reserve);
}

}  // namespace rs::guest
