#include "tools/stat/process.hpp"

#include <sys/stat.h>

#include <algorithm>

#include "config/report.hpp"
#include "config/text.hpp"
#include "core/status/board_layout.hpp"
#include "core/status/off_switch.hpp"
#include "core/status/sign.hpp"
#include "tools/common/system.hpp"

namespace rs::tools {
namespace {

// False if the library is not among them.
bool read_mappings(std::string_view maps, Process& process) {
    bool found = false;
    while (!maps.empty()) {
        std::string_view line = config::take_until(maps, '\n');
        const std::size_t at = line.find("/librspreload.so");
        // That one is rdma-core's.
        if (at == std::string_view::npos || line.substr(0, at).ends_with("/rsocket")) continue;
        enum { range, offset = 2, inode = 4 };
        std::string_view fields[inode + 1];
        for (std::string_view& field : fields) field = config::take_word(line);
        const std::uint64_t number = from_hex(fields[offset]);
        const auto reason = static_cast<status::Reason>(number >> 16);
        if (number == status::sign_offset(reason) && is_known(reason)) process.refusal = reason;
        if (std::exchange(found, true)) continue;
        // The first is for root only, but also opens a file that an upgrade has replaced.
        const std::string path(config::trim(line));
        const std::string ways[] = {process.directory + "/map_files/" + std::string(fields[range]),
                                    process.directory + "/root" + path, path};
        for (const std::string& way : ways) {
            if (process.library.empty() && open_regular(way)) process.library = way;
        }
    }
    return found;
}

// Unlike prlimit, the file is open to all.
bool is_switched_off(const std::string& directory) {
    constexpr std::string_view name = "Max file locks";
    const std::string limits = read_all(directory + "/limits");
    const std::size_t at = limits.find(name);
    if (at == std::string::npos) return false;
    std::string_view rest = std::string_view(limits).substr(at + name.size());
    const auto next = [&] {
        return config::parse_number(config::take_word(rest)).value_or(RLIM_INFINITY);
    };
    return status::says_off({next(), next()});
}

// The base name of argv[0]. Servers overwrite it with a title, such as "nginx: worker process".
std::string invoked_name(const std::string& directory, const std::string& short_name) {
    const std::string line = read_all(directory + "/cmdline");
    std::string_view rest = line;
    const std::string_view first = config::take_until(rest, '\0');
    const auto base = [](std::string_view path) { return path.substr(path.rfind('/') + 1); };
    if (base(first) == short_name) return short_name;
    const std::string_view word = base(first.substr(0, first.find_first_of(" :")));
    return std::string(word.starts_with(short_name) ? word : base(first));
}

// As argv has them, with a null at the end.
std::vector<const char*> split_strings(const std::string& block) {
    std::vector<const char*> strings;
    for (std::string_view rest = block; !rest.empty();)
        strings.push_back(config::take_until(rest, '\0').data());
    strings.push_back(nullptr);
    return strings;
}

void read_descriptors(Process& process) {
    const std::string board_link = std::string("/memfd:") + status::board_name + " (deleted)";
    for (const std::string& name : list_directory(process.directory + "/fd")) {
        const std::string path = process.directory + "/fd/" + name;
        const std::string target = read_link(path);
        if (target == board_link) process.board = path;
        if (!target.starts_with("socket:[")) continue;
        const std::uint64_t inode = std::stoull(target.substr(target.find('[') + 1));
        process.sockets.emplace(inode, std::stoi(name));
    }
}

}  // namespace

std::vector<int> all_pids() {
    std::vector<int> pids;
    for (const std::string& name : list_directory("/proc")) {
        if (const auto pid = config::parse_number(name)) pids.push_back(static_cast<int>(*pid));
    }
    std::ranges::sort(pids);
    return pids;
}

std::optional<Process> find_process(int pid, std::string& why_not) {
    Process process;
    process.pid = pid;
    process.directory = "/proc/" + std::to_string(pid);
    if (const std::string maps = read_all(process.directory + "/maps");
        !read_mappings(maps, process)) {
        const std::string status = read_all(process.directory + "/status");
        if (!maps.empty()) {
            why_not = "it has not loaded librspreload";
        } else if (status.find("\nVmSize:") == std::string::npos) {
            why_not = "there is no such running program";
        } else {
            why_not = "only root may look at it";
        }
        return std::nullopt;
    }
    read_descriptors(process);
    process.switched_off = is_switched_off(process.directory);
    // The kernel keeps 15 bytes of the name.
    process.program = read_line(process.directory + "/comm");
    if (process.program.size() == 15) {
        const std::string full = invoked_name(process.directory, process.program);
        if (full.starts_with(process.program)) process.program = full.substr(0, 64);
    }
    return process;
}

std::string release_of(const std::string& library) {
    static std::map<std::pair<dev_t, ino_t>, std::string> known;
    const Descriptor file = open_regular(library);
    struct stat status {};
    if (!file || fstat(file.get(), &status) != 0) return {};
    const auto [entry, is_new] = known.try_emplace({status.st_dev, status.st_ino});
    if (!is_new) return entry->second;
    // The mark comes before the debugging information.
    std::string bytes(std::min<off_t>(status.st_size, 16 << 20), '\0');
    constexpr std::string_view mark = RS_VERSION_MARK;
    const std::size_t at =
        read(file.get(), bytes.data(), bytes.size()) > 0 ? bytes.find(mark) : std::string::npos;
    if (at == std::string::npos) return {};
    std::string_view rest = std::string_view(bytes).substr(at + mark.size(), 32);
    return entry->second = config::take_until(rest, '\0');
}

config::Settings settings_of(const Process& process) {
    const std::string block = read_all(process.directory + "/environ");
    const std::string line = read_all(process.directory + "/cmdline");
    const std::vector<const char*> environment = split_strings(block);
    const std::vector<const char*> words = split_strings(line);
    // A process in our mount namespace read the files before any chroot.
    const bool sees_our_files =
        read_link(process.directory + "/ns/mnt") == read_link("/proc/self/ns/mnt");
    return config::inspect(invoked_name(process.directory, process.program).c_str(),
                           environment.data(), line.empty() ? nullptr : &words[1],
                           sees_our_files ? "" : process.directory + "/root",
                           process.directory + "/cwd/")
        .settings;
}

}  // namespace rs::tools
