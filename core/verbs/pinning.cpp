#include "core/verbs/pinning.hpp"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/stat.h>

#include <charconv>

#include "core/base/sys.hpp"
#include "core/guest/small_file.hpp"

namespace rs::verbs {
namespace {

// CAP_IPC_LOCK counts only in the first user namespace, and a container's root seldom has it.
bool is_exempt() {
    constexpr ino_t first_namespace = 0xEFFFFFFD;
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3]{};
    if (sys::call(SYS_capget, &header, +sets) != 0 || (sets[0].effective >> CAP_IPC_LOCK & 1) == 0)
        return false;
    struct stat status {};
    return sys::call(SYS_newfstatat, AT_FDCWD, "/proc/self/ns/user", &status, 0) != 0 ||
           status.st_ino == first_namespace;
}

// 0 if it cannot be read. Pinning then fails at the limit, which is handled too.
std::size_t pinned_bytes() {
    char buffer[2048];
    const std::string_view text = guest::read_file("/proc/thread-self/status", buffer);
    const std::size_t at = text.find_first_of("0123456789", text.find("\nVmPin:"));
    std::size_t kib = 0;
    if (at != std::string_view::npos) std::from_chars(text.begin() + at, text.end(), kib);
    return kib << 10;
}

}  // namespace

std::size_t pinning_limit() {
    const rlim_t limit = sys::limit(RLIMIT_MEMLOCK).rlim_cur;
    return limit == RLIM_INFINITY || is_exempt() ? SIZE_MAX : limit;
}

Pinning read_pinning() {
    const std::size_t limit = pinning_limit();
    return {limit, limit != SIZE_MAX ? pinned_bytes() : 0};
}

}  // namespace rs::verbs
