#include "core/status/sign.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include "core/base/sys.hpp"

namespace rs::status {
namespace {

[[gnu::used, gnu::retain]] constexpr char version_mark[] = RS_VERSION_MARK RS_VERSION;

}  // namespace

// With the loader's own calls, since the program may be excluded for its seccomp filter.
void put_up_sign(const char* library, Reason reason) {
    const long fd = sys::call(SYS_openat, AT_FDCWD, library, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    sys::call(SYS_mmap, 0, 1, PROT_NONE, MAP_PRIVATE, fd, sign_offset(reason));
    sys::call(SYS_close, fd);
}

}  // namespace rs::status
