#include "core/guest/cgroups.hpp"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>

#include "tests/unit/catch.hpp"

namespace rs::guest {
namespace {

struct Groups {
    ~Groups() { std::filesystem::remove_all(root); }
    void write(const std::string& name, const char* text) const {
        std::filesystem::create_directories((root / name).parent_path());
        std::ofstream(root / name) << text << '\n';
    }
    [[nodiscard]] Cgroups of(const char* membership) const { return {membership, root.string()}; }
    [[nodiscard]] double quota(const char* membership) const { return of(membership).cpu_quota(); }

    std::filesystem::path root =
        std::filesystem::temp_directory_path() / ("rspreload-cgroups-" + std::to_string(getpid()));
};

}  // namespace

TEST_CASE("the tightest CPU quota above a process counts", "[cgroups]") {
    const Groups groups;
    groups.write("pod/app/cpu.max", "max 100000");
    CHECK(std::isinf(groups.quota("0::/pod/app\n")));
    groups.write("pod/cpu.max", "150000 100000");
    CHECK(groups.quota("0::/pod/app\n") == 1.5);
    groups.write("pod/app/cpu.max", "25000 50000");
    CHECK(groups.quota("0::/pod/app\n") == 0.5);
    CHECK(std::isinf(groups.quota("0::/\n")));
    CHECK(std::isinf(groups.quota("")));
}

TEST_CASE("a version 1 quota is found, also at the top of a container's mount", "[cgroups]") {
    const Groups groups;
    const char* membership = "4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/\n";
    groups.write("cpu/cpu.cfs_period_us", "100000");
    groups.write("cpu/cpu.cfs_quota_us", "-1");
    groups.write("cpu/other/cpu.cfs_period_us", "100000");
    groups.write("cpu/other/cpu.cfs_quota_us", "1000");
    CHECK(std::isinf(groups.quota(membership)));
    groups.write("cpu/cpu.cfs_quota_us", "200000");
    CHECK(groups.quota(membership) == 2);
}

TEST_CASE("a group can spare what is free or cached, less a reserve", "[cgroups]") {
    const Groups groups;
    const auto spare = [&] { return groups.of("0::/pod/app\n").spare_memory(5000); };
    groups.write("pod/app/memory.max", "max");
    CHECK(spare() == 5000);
    groups.write("pod/memory.max", "8000");
    groups.write("pod/memory.current", "1000");
    CHECK(spare() == 5000);
    groups.write("pod/memory.current", "7500");
    CHECK(spare() == 0);
    groups.write("pod/memory.stat",
                 "shmem 4000\ninactive_file 1000\nactive_file 2000\nslab_reclaimable 100");
    CHECK(spare() == 2600);
    groups.write("pod/app/memory.high", "800");
    groups.write("pod/app/memory.current", "600");
    CHECK(spare() == 100);
    groups.write("pod/app/memory.current", "900");
    CHECK(spare() == 0);
}

TEST_CASE("a version 1 memory limit counts too", "[cgroups]") {
    const Groups groups;
    const auto spare = [&] { return groups.of("4:memory:/app\n0::/\n").spare_memory(5000); };
    groups.write("memory/app/memory.limit_in_bytes", "9223372036854771712");
    groups.write("memory/app/memory.usage_in_bytes", "8000");
    groups.write("memory/app/memory.stat",
                 "active_file 1500\ntotal_active_file 1500\ntotal_inactive_file 0");
    CHECK(spare() == 5000);
    groups.write("memory/app/memory.limit_in_bytes", "8000");
    CHECK(spare() == 500);
    groups.write("memory/app/memory.kmem.usage_in_bytes", "6000");
    CHECK(spare() == 2500);
}

TEST_CASE("a group is short of tasks from half of its limit on", "[cgroups]") {
    const Groups groups;
    const auto is_short = [&] { return groups.of("0::/pod/app\n").is_short_of_tasks(); };
    groups.write("pod/app/pids.max", "max");
    groups.write("pod/app/pids.current", "40");
    groups.write("pod/pids.max", "100");
    groups.write("pod/pids.current", "49");
    CHECK_FALSE(is_short());
    groups.write("pod/pids.current", "50");
    CHECK(is_short());
}

}  // namespace rs::guest
