// Programs that LD_PRELOAD cannot reach.
#include <elf.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include <cstdlib>
#include <cstring>

#include "config/text.hpp"
#include "tools/check/findings.hpp"

namespace rs::tools {
namespace {

#if defined(__x86_64__)
constexpr int our_machine = EM_X86_64;
#else
constexpr int our_machine = EM_AARCH64;
#endif

// Shorter if the file is.
std::string read_at(int fd, std::uint64_t offset, std::size_t size) {
    std::string bytes(size, '\0');
    const ssize_t count = pread(fd, bytes.data(), size, static_cast<off_t>(offset));
    bytes.resize(count < 0 ? 0 : count);
    return bytes;
}

// Zeros where the file ends.
template <typename T>
T read_at(int fd, std::uint64_t offset) {
    T value{};
    const std::string bytes = read_at(fd, offset, sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
}

bool has_interpreter(int fd, const Elf64_Ehdr& header) {
    for (unsigned i = 0; i < header.e_phnum; ++i) {
        const auto segment = read_at<Elf64_Phdr>(fd, header.e_phoff + i * sizeof(Elf64_Phdr));
        if (segment.p_type == PT_INTERP) return true;
    }
    return false;
}

bool is_go(int fd, const Elf64_Ehdr& header) {
    const auto names =
        read_at<Elf64_Shdr>(fd, header.e_shoff + header.e_shstrndx * sizeof(Elf64_Shdr));
    const std::string table =
        read_at(fd, names.sh_offset, std::min<std::size_t>(names.sh_size, 8192));
    return table.find(".go.buildinfo") != std::string::npos ||
           table.find(".note.go.buildid") != std::string::npos;
}

// Why ld.so would run it in secure mode, or null.
const char* gains_privilege(const std::string& path) {
    struct stat file {};
    struct statvfs mount {};
    if (stat(path.c_str(), &file) != 0 || statvfs(path.c_str(), &mount) != 0) return nullptr;
    if ((mount.f_flag & ST_NOSUID) != 0) return nullptr;
    if ((file.st_mode & S_ISUID) != 0 && file.st_uid != getuid()) return "is setuid";
    if ((file.st_mode & S_ISGID) != 0 && file.st_gid != getgid()) return "is setgid";
    if (getuid() != 0 && getxattr(path.c_str(), "security.capability", nullptr, 0) > 0) {
        return "has file capabilities";
    }
    return nullptr;
}

bool is_runnable(const std::string& path) {
    struct stat file {};
    return stat(path.c_str(), &file) == 0 && S_ISREG(file.st_mode) &&
           access(path.c_str(), X_OK) == 0;
}

// For a script, its interpreter.
std::string binary_behind(std::string path) {
    for (int depth = 0; depth < 4; ++depth) {
        const std::string start = config::normalise(read_at(open_regular(path).get(), 0, 256));
        if (!start.starts_with("#!")) break;
        std::string_view rest = std::string_view(start).substr(2);
        std::string_view line = config::take_until(rest, '\n');
        path = config::take_word(line);
    }
    return path;
}

}  // namespace

std::string find_program(const std::string& program) {
    if (program.find('/') != std::string::npos) return is_runnable(program) ? program : "";
    const char* path = std::getenv("PATH");
    for (std::string_view rest = path == nullptr ? "/usr/bin:/bin" : path; !rest.empty();) {
        const std::string directory(config::take_until(rest, ':'));
        std::string candidate = (directory.empty() ? "." : directory) + "/" + program;
        if (is_runnable(candidate)) return candidate;
    }
    return {};
}

void check_reach(const std::string& path, Findings& findings) {
    const std::string binary = binary_behind(path);
    const auto unreachable = [&](const std::string& why, const char* remedy) {
        findings.push_back({binary + " " + why + ", so its sockets stay on the kernel", remedy});
    };
    if (const char* privilege = gains_privilege(binary)) {
        return unreachable(privilege, "start it as a user who has that privilege already");
    }
    const Descriptor file = open_regular(binary);
    const auto header = read_at<Elf64_Ehdr>(file.get(), 0);
    if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return;
    const std::string_view name = std::string_view(binary).substr(binary.rfind('/') + 1);
    if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != our_machine) {
        unreachable("is built for another architecture", "use a build for this one");
    } else if (is_go(file.get(), header)) {
        unreachable("is a Go program and makes its own system calls",
                    "none; preloaded peers reach it over plain TCP");
    } else if (!has_interpreter(file.get(), header) && !name.starts_with("ld-linux")) {
        unreachable("is statically linked", "use a build that links glibc dynamically");
    }
}

}  // namespace rs::tools
