// What the control groups above this process allow it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace rs::guest {

// Each question reads the kernel's files afresh. One that cannot be read sets no limit.
class Cgroups {
public:
    Cgroups();
    // `membership` is as in /proc/PID/cgroup, and `root` is where the groups are mounted.
    Cgroups(std::string membership, std::string root)
        : membership_(std::move(membership)), root_(std::move(root)) {}

    // The tightest, in CPUs, or infinity.
    [[nodiscard]] double cpu_quota() const;
    // Whether some group has used up half of the threads and processes that it may have.
    [[nodiscard]] bool is_short_of_tasks() const;
    // How much of `wanted` every group can spare.
    [[nodiscard]] std::uint64_t spare_memory(std::uint64_t wanted) const;

private:
    using Visit = std::function<void(const std::string& directory, bool version_2)>;
    void for_each_group(const std::string& controller, const Visit& visit) const;

    std::string membership_;
    std::string root_;
};

// What is left of `available` bytes, out of `total`, beside a reserve for the programs.
std::uint64_t beyond_reserve(std::uint64_t available, std::uint64_t total);

}  // namespace rs::guest
