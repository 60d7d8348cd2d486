#include "core/guest/fdinfo.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cstdio>

#include "core/guest/fd.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/small_file.hpp"
#include "core/guest/thread.hpp"

namespace rs::guest {
namespace {

// Inside a DescriptorCreation.
struct Held {
    Fd file;
    Fd place;
    int number = -1;  // the one that `file` describes. `place` has it, unless the program took it.

    [[nodiscard]] bool works() const { return file && place.get() == number; }
};

constinit PerProcess<Held> held_fdinfo;

std::array<char, 40> path_of(const char* process, int fd) {
    std::array<char, 40> path{};
    std::snprintf(path.data(), path.size(), "/proc/%s/fdinfo/%d", process, fd);
    return path;
}

int read_held(int fd, const std::function<void(std::string_view)>& visit) {
    if (sys::call(SYS_dup3, fd, held_fdinfo->number, O_CLOEXEC) < 0) return -ENOPKG;
    int result = sys::call_int(SYS_lseek, held_fdinfo->file.get(), 0, SEEK_SET);
    if (result == 0) result = for_each_line_of(held_fdinfo->file.get(), visit);
    sys::call(SYS_dup3, held_fdinfo->file.get(), held_fdinfo->number, O_CLOEXEC);
    return result;
}

}  // namespace

int for_each_fdinfo_line(int fd, const std::function<void(std::string_view)>& visit) {
    if (held_fdinfo.exists()) {
        const DescriptorCreation creation;
        if (held_fdinfo->works()) return read_held(fd, visit);
    }
    const int result = for_each_line(path_of("thread-self", fd).data(), visit);
    return result == -ENOENT || result == -ENOTDIR || result == -EACCES ? -ENOPKG : result;
}

void hold_fdinfo_open() {
    if (in_vfork_child()) return;
    Held& ours = held_fdinfo.get();
    const DescriptorCreation creation;
    if (ours.works()) return;
    // Anything that cannot lead out of a chroot will do to reserve the number.
    const auto open_into = [](Fd& fd, const char* path) {
        const int low = sys::call_int(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
        if (low < 0) return false;
        fd.duplicate(low);
        sys::call(SYS_close, low);
        return static_cast<bool>(fd);
    };
    if (open_into(ours.place, "/proc/self/stat") &&
        open_into(ours.file, path_of("self", ours.place.get()).data())) {
        ours.number = ours.place.get();
    } else {
        ours = {};
    }
}

void let_fdinfo_go() {
    if (!held_fdinfo.exists() || in_vfork_child()) return;
    const DescriptorCreation creation;
    held_fdinfo.get() = {};
}

bool fdinfo_is_private() {
    struct stat status {};
    return sys::call(SYS_newfstatat, AT_FDCWD, "/proc/self/fdinfo", &status, 0) == 0 &&
           (status.st_mode & S_IROTH) == 0;
}

}  // namespace rs::guest
