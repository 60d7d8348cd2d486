#include "config/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>

#include "config/text.hpp"
#include "core/base/sys.hpp"

namespace rs::config {
namespace {

int get_status(const std::string& path, struct stat& status) {
    return sys::call_int(SYS_newfstatat, AT_FDCWD, path.c_str(), &status, 0);
}

bool means_absent(int result) {
    return result == -ENOENT || result == -ENOTDIR;
}

File refused(std::string why) {
    return {File::State::refused, std::move(why)};
}

// Not strerror, which may allocate to translate.
File unreadable(long result) {
    if (result == -EACCES) return refused("permission to read it is denied");
    return refused("it cannot be read (errno " + std::to_string(-result) + ")");
}

// Returns the count, or -errno.
long read_into(const std::string& path, std::string& bytes) {
    const int fd = sys::call_int(SYS_openat, AT_FDCWD, path.c_str(),
                                 O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return fd;
    std::size_t done = 0;
    long result = 0;
    while (done < bytes.size()) {
        result = sys::call(SYS_read, fd, &bytes[done], bytes.size() - done);
        if (result == -EINTR) continue;
        if (result <= 0) break;
        done += static_cast<std::size_t>(result);
    }
    sys::call(SYS_close, fd);
    return result < 0 ? result : static_cast<long>(done);
}

}  // namespace

File read_file(const std::string& path) {
    // Looks first, because opening a device or a FIFO has effects.
    struct stat status {};
    const int found = get_status(path, status);
    if (means_absent(found)) return {};
    if (found < 0) return unreadable(found);
    const bool is_dev_null = S_ISCHR(status.st_mode) && status.st_rdev == makedev(1, 3);
    if (is_dev_null) return {};
    if (!S_ISREG(status.st_mode)) return refused("it is not a regular file");
    const auto size = static_cast<std::size_t>(status.st_size);
    if (size > largest_file) return refused("it is larger than 1 MiB");

    std::string bytes(size, '\0');
    const long count = read_into(path, bytes);
    if (count < 0) return unreadable(count);
    bytes.resize(static_cast<std::size_t>(count));
    return {File::State::read, normalise(bytes)};
}

std::string start_of_executable(const std::string& path) {
    struct stat status {};
    if (get_status(path, status) < 0 || !S_ISREG(status.st_mode) || (status.st_mode & 0111) == 0)
        return {};
    std::string bytes(256, '\0');
    bytes.resize(std::max(read_into(path, bytes), 0L));
    return bytes;
}

bool exists(const std::string& path) {
    struct stat status {};
    return !means_absent(get_status(path, status));
}

}  // namespace rs::config
