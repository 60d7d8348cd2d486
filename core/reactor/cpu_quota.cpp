#include "core/reactor/cpu_quota.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <limits>
#include <string>

#include "core/base/tuning.hpp"
#include "core/guest/small_file.hpp"
#include "core/reactor/cpu_list.hpp"

namespace rs::reactor {
namespace {

constexpr double unlimited = std::numeric_limits<double>::infinity();

constinit std::atomic<bool> rationed{false};

std::string_view take_until(std::string_view& text, char separator) {
    const std::string_view first = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(text.size(), first.size() + 1));
    return first;
}

// 0 for "max" and "-1".
double number_in(std::string_view text) {
    std::size_t number = 0;
    std::from_chars(text.begin(), text.end(), number);
    return static_cast<double>(number);
}

double quota_of_group(const std::string& directory, bool version_2) {
    char buffer[48];
    const auto read = [&](const char* name) {
        return guest::read_file((directory + name).c_str(), buffer);
    };
    std::string_view text = read(version_2 ? "/cpu.max" : "/cpu.cfs_quota_us");
    const double quota = number_in(take_until(text, ' '));
    if (quota == 0) return unlimited;
    return quota / number_in(version_2 ? text : read("/cpu.cfs_period_us"));
}

// Not the affinity mask: other processes in the group may have other CPUs.
double size_of_machine() {
    const cpu_set_t cpus = online_cpus();
    return CPU_COUNT(&cpus) == 0 ? unlimited : CPU_COUNT(&cpus);
}

}  // namespace

double cpu_quota(std::string_view membership, std::string_view root) {
    double least = unlimited;
    while (!membership.empty()) {
        std::string_view path = take_until(membership, '\n');
        take_until(path, ':');
        const std::string controllers(take_until(path, ':'));
        const bool version_2 = controllers.empty();
        if (!version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
        const std::string top = std::string(root) + (version_2 ? "" : "/cpu");
        // Up to the top, which in a container may be the group itself under another name.
        if (path == "/") path = {};
        for (;; path = path.substr(0, path.rfind('/'))) {
            least = std::min(least, quota_of_group(top + std::string(path), version_2));
            if (!path.starts_with('/')) break;
        }
    }
    return least;
}

bool cpu_is_rationed() {
    return rationed.load(std::memory_order_relaxed);
}

void review_cpu_quota() {
    static constinit base::Time next_review{};
    const base::Time time = base::now();
    if (time < next_review) return;
    next_review = time + tuning::quota_interval;
    char buffer[4096];
    const double quota = cpu_quota(guest::read_file("/proc/self/cgroup", buffer), "/sys/fs/cgroup");
    rationed = quota != unlimited && quota < size_of_machine();
}

}  // namespace rs::reactor
