// Programs that LD_PRELOAD cannot reach.
#include <elf.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include <climits>
#include <cstdlib>
#include <cstring>

#include "config/script.hpp"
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

// The dynamic loader that it names, if any.
std::string loader_of(int fd, const Elf64_Ehdr& header) {
    for (unsigned i = 0; i < header.e_phnum; ++i) {
        const auto segment = read_at<Elf64_Phdr>(fd, header.e_phoff + i * sizeof(Elf64_Phdr));
        if (segment.p_type == PT_INTERP)
            return read_at(fd, segment.p_offset, std::min<std::size_t>(segment.p_filesz, PATH_MAX));
    }
    return {};
}

// The library asks AddressSanitizer to accept it, but a program with options of its own comes
// first.
bool overrides_sanitizer_options(int fd, const Elf64_Ehdr& header) {
    const auto section = [&](unsigned index) {
        return read_at<Elf64_Shdr>(fd, header.e_shoff + index * sizeof(Elf64_Shdr));
    };
    for (unsigned i = 0; i < header.e_shnum; ++i) {
        if (section(i).sh_type != SHT_DYNAMIC) continue;
        const Elf64_Shdr table = section(section(i).sh_link);
        const std::string names =
            read_at(fd, table.sh_offset, std::min<std::size_t>(table.sh_size, 16 << 20));
        return names.find("__asan_default_options") != std::string::npos;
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

std::vector<std::string> command_of(const std::string& program) {
    std::vector<std::string> command{program};
    for (int depth = 0; depth < 4; ++depth) {
        const std::string path = find_program(command.front());
        std::string interpreter = config::interpreter_of(path);
        if (interpreter.empty()) break;
        command.front() = path;
        command.insert(command.begin(), std::move(interpreter));
    }
    return command;
}

Launch check_reach(const std::string& path, Findings& findings) {
    const std::string binary = find_program(command_of(path).front());
    const auto unreachable = [&](const std::string& why, const char* remedy) {
        findings.push_back({binary + " " + why + ", so its sockets stay on the kernel", remedy});
    };
    if (const char* privilege = gains_privilege(binary)) {
        unreachable(privilege, "start it as a user who has that privilege already");
        return Launch::as_usual;
    }
    const Descriptor file = open_regular(binary);
    const auto header = read_at<Elf64_Ehdr>(file.get(), 0);
    if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return Launch::as_usual;
    const std::string_view name = config::base_name(binary);
    const std::string loader = loader_of(file.get(), header);
    // musl's loader would refuse to start it.
    if (config::base_name(loader).starts_with("ld-musl") || name.starts_with("ld-musl")) {
        unreachable("is linked with musl and runs without the library",
                    "use a build that links glibc");
        return Launch::without_library;
    }
    if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != our_machine) {
        unreachable("is built for another architecture", "use a build for this one");
    } else if (is_go(file.get(), header)) {
        unreachable("is a Go program and makes its own system calls",
                    "none; preloaded peers reach it over plain TCP");
    } else if (loader.empty() && !name.starts_with("ld-linux")) {
        unreachable("is statically linked", "use a build that links glibc dynamically");
    }
    return overrides_sanitizer_options(file.get(), header) ? Launch::sanitized : Launch::as_usual;
}

}  // namespace rs::tools
