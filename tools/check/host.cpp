// What this host offers each lane.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "tools/check/findings.hpp"
#include "tools/common/tcp_bytes.hpp"

namespace rs::tools {
namespace {

constexpr rlim_t ample_memory = 64 << 20;
constexpr const char* node_remedy =
    "make /dev/infiniband/* readable and writable for this user; in a container, pass them in";

bool check_shared_memory(Findings& findings) {
    const std::size_t before = findings.size();
    if (!Descriptor(memfd_create("rsocket-check", MFD_CLOEXEC | MFD_ALLOW_SEALING))) {
        findings.push_back({std::string("memfd_create fails: ") + std::strerror(errno),
                            "allow it in the seccomp profile"});
    }
    rlimit file_size{};
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < ample_memory) {
        findings.push_back({"the file size limit, which also bounds shared memory, is only " +
                                byte_count(static_cast<double>(file_size.rlim_cur)),
                            "run 'ulimit -f unlimited'"});
    }
    const bool usable = findings.size() == before;
    if (!tcp_bytes("/proc/self")) {
        findings.push_back({"sock_diag does not answer, so short connections get no lane",
                            "run 'modprobe tcp_diag', and allow AF_NETLINK sockets"});
    }
    return usable;
}

// After "4: " in "4: ACTIVE".
std::string named_value(const std::string& path) {
    const std::string line = read_line(path);
    return line.substr(std::min(line.size(), line.find(' ') + 1));
}

bool check_port(const std::string& device, const std::string& number, Findings& findings) {
    const std::string directory = "/sys/class/infiniband/" + device;
    const std::string port = directory + "/ports/" + number;
    const std::string name = device + " port " + number;
    const std::string state = named_value(port + "/state");
    const std::string netdev = read_line(port + "/gid_attrs/ndevs/0");
    const bool infiniband = read_line(port + "/link_layer") == "InfiniBand";
    const bool iwarp = named_value(directory + "/node_type") == "RNIC";
    print_item(name,
               state + ", " +
                   (infiniband ? "InfiniBand"
                    : iwarp    ? "iWARP"
                               : "RoCE") +
                   (netdev.empty() ? "" : " on " + netdev) +
                   (iwarp ? "; used only with via=shm,rdma, require or handshake=native" : ""));
    if (state.starts_with("ACTIVE")) return true;
    findings.push_back(
        {name + " is " + state, infiniband ? "check the cable, and that a subnet manager is running"
                                           : "check the cable, and run 'ip link set " +
                                                 (netdev.empty() ? "INTERFACE" : netdev) + " up'"});
    return false;
}

bool may_open(const std::string& node) {
    return access(("/dev/infiniband/" + node).c_str(), R_OK | W_OK) == 0;
}

bool check_device_nodes(Findings& findings) {
    const std::size_t before = findings.size();
    if (access("/sys/class/misc/rdma_cm", F_OK) != 0) {
        findings.push_back(
            {"the RDMA connection manager is not loaded", "run 'modprobe rdma_ucm'"});
    } else if (!may_open("rdma_cm")) {
        findings.push_back({"/dev/infiniband/rdma_cm cannot be opened", node_remedy});
    }
    const std::vector<std::string> nodes = list_directory("/sys/class/infiniband_verbs");
    if (std::ranges::none_of(nodes, may_open)) {
        findings.push_back({"no /dev/infiniband/uverbs* can be opened", node_remedy});
    }
    return findings.size() == before;
}

bool check_drivers(void* verbs, Findings& findings) {
    const auto list = reinterpret_cast<ibv_device** (*)(int*)>(dlsym(verbs, "ibv_get_device_list"));
    const auto release =
        reinterpret_cast<void (*)(ibv_device**)>(dlsym(verbs, "ibv_free_device_list"));
    int count = 0;
    if (ibv_device** devices = list != nullptr ? list(&count) : nullptr) release(devices);
    if (count > 0) return true;
    findings.push_back({"libibverbs has no driver for any device", "install ibverbs-providers"});
    return false;
}

bool may_pin_anything() {
    const std::string status = read_all("/proc/self/status");
    const std::size_t at = status.find("CapEff:");
    // The capability counts only in the first user namespace, which maps every id.
    return at != std::string::npos &&
           read_all("/proc/self/uid_map").find("4294967295") != std::string::npos &&
           (std::strtoull(&status[at + 7], nullptr, 16) >> CAP_IPC_LOCK & 1) != 0;
}

void check_pinned_memory(bool matters, Findings& findings) {
    rlimit limit{};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY) return print_item("pinned memory", "unlimited");
    if (may_pin_anything()) return print_item("pinned memory", "unlimited (CAP_IPC_LOCK)");
    const std::string size = byte_count(static_cast<double>(limit.rlim_cur));
    print_item("pinned memory", "at most " + size);
    if (matters && limit.rlim_cur < ample_memory) {
        findings.push_back({"a limit of " + size + " of pinned memory allows few RDMA lanes",
                            "run 'ulimit -l unlimited', or set LimitMEMLOCK=infinity in the unit"});
    }
}

}  // namespace

bool check_host(Findings& findings) {
    print_heading("Host");
    print_item("shared memory", check_shared_memory(findings) ? "usable" : "not usable");

    void* verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    const bool installed = verbs != nullptr && dlopen("librdmacm.so.1", RTLD_NOW) != nullptr;
    print_item("rdma-core", installed ? "installed" : "not installed");

    std::vector<std::string> devices = list_directory("/sys/class/infiniband");
    std::ranges::sort(devices);
    if (devices.empty())
        print_item("RDMA devices", "none: traffic between hosts stays on the kernel");
    bool active = false;
    for (const std::string& device : devices) {
        for (const std::string& port :
             list_directory("/sys/class/infiniband/" + device + "/ports")) {
            active |= check_port(device, port, findings);
        }
    }
    check_pinned_memory(!devices.empty(), findings);
    if (devices.empty()) return false;
    if (!installed) {
        findings.push_back(
            {"rdma-core's libraries are missing", "install librdmacm1 and ibverbs-providers"});
    }
    return check_device_nodes(findings) && installed && check_drivers(verbs, findings) && active;
}

}  // namespace rs::tools
