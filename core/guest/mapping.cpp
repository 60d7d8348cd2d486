#include "core/guest/mapping.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "core/base/sys.hpp"

namespace rs::guest {
namespace {

constexpr int size_seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

}  // namespace

Mapping::~Mapping() {
    if (data_ != nullptr) sys::call(SYS_munmap, data_, size_);
}

Mapping Mapping::anonymous(std::size_t size) {
    return map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

Mapping Mapping::shared(int fd, std::size_t size) {
    Mapping mapping = map(size, MAP_SHARED, fd);
    // Most of it is never touched.
    if (mapping) sys::call(SYS_madvise, mapping.data_, size, MADV_NOHUGEPAGE);
    return mapping;
}

Mapping Mapping::map(std::size_t size, int flags, int fd) {
    Mapping mapping;
    // Mapped without access at first, or a program under mlockall would fault all of it in.
    const long address = sys::call(SYS_mmap, nullptr, size, PROT_NONE, flags, fd, 0);
    if (address < 0) return mapping;
    mapping.data_ = reinterpret_cast<std::byte*>(address);
    mapping.size_ = size;
    sys::call(SYS_munlock, address, size);
    sys::call(SYS_madvise, address, size, MADV_DONTFORK);
    if (sys::call(SYS_mprotect, address, size, PROT_READ | PROT_WRITE) < 0) return {};
    return mapping;
}

int create_sealed_memory(Fd& fd, const char* name, std::size_t size) {
    rlimit limit{};
    sys::call(SYS_prlimit64, 0, RLIMIT_FSIZE, nullptr, &limit);
    if (limit.rlim_cur < size) return -EFBIG;
    int result = fd.open(
        [name] { return sys::call(SYS_memfd_create, name, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
    if (result == 0) result = sys::call_int(SYS_ftruncate, fd.get(), size);
    if (result == 0) result = sys::call_int(SYS_fcntl, fd.get(), F_ADD_SEALS, size_seals);
    if (result < 0) fd.reset();
    return result;
}

bool is_sealed_memory(int fd, std::size_t size) {
    struct stat status {};
    struct statfs filesystem {};
    const long seals = sys::call(SYS_fcntl, fd, F_GET_SEALS);
    // A huge-page memfd takes the same seals, and raises SIGBUS when its pool is empty.
    return seals >= 0 && (seals & size_seals) == size_seals &&
           sys::call(SYS_fstat, fd, &status) == 0 &&
           static_cast<std::size_t>(status.st_size) == size &&
           sys::call(SYS_fstatfs, fd, &filesystem) == 0 && filesystem.f_type == TMPFS_MAGIC;
}

}  // namespace rs::guest
