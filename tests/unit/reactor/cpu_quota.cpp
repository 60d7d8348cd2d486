#include "core/reactor/cpu_quota.hpp"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>

#include "tests/unit/catch.hpp"

namespace rs::reactor {
namespace {

struct Cgroups {
    ~Cgroups() { std::filesystem::remove_all(root); }
    void write(const std::string& name, const char* text) const {
        std::filesystem::create_directories((root / name).parent_path());
        std::ofstream(root / name) << text << '\n';
    }
    [[nodiscard]] double quota(const char* membership) const {
        return cpu_quota(membership, root.string());
    }

    std::filesystem::path root =
        std::filesystem::temp_directory_path() / ("rspreload-cgroups-" + std::to_string(getpid()));
};

}  // namespace

TEST_CASE("the tightest CPU quota above a process counts", "[quota]") {
    const Cgroups groups;
    groups.write("pod/app/cpu.max", "max 100000");
    CHECK(std::isinf(groups.quota("0::/pod/app\n")));
    groups.write("pod/cpu.max", "150000 100000");
    CHECK(groups.quota("0::/pod/app\n") == 1.5);
    groups.write("pod/app/cpu.max", "25000 50000");
    CHECK(groups.quota("0::/pod/app\n") == 0.5);
    CHECK(std::isinf(groups.quota("0::/\n")));
    CHECK(std::isinf(groups.quota("")));
}

TEST_CASE("a version 1 quota is found, also at the top of a container's mount", "[quota]") {
    const Cgroups groups;
    const char* membership = "4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/\n";
    groups.write("cpu/cpu.cfs_period_us", "100000");
    groups.write("cpu/cpu.cfs_quota_us", "-1");
    groups.write("cpu/other/cpu.cfs_period_us", "100000");
    groups.write("cpu/other/cpu.cfs_quota_us", "1000");
    CHECK(std::isinf(groups.quota(membership)));
    groups.write("cpu/cpu.cfs_quota_us", "200000");
    CHECK(groups.quota(membership) == 2);
}

}  // namespace rs::reactor
