#include "core/guest/mapping.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "core/base/clock.hpp"
#include "core/base/pages.hpp"
#include "core/base/sys.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/small_file.hpp"

namespace rs::guest {
namespace {

constexpr int size_seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

struct Census {
    std::atomic<long> ours{0};
    std::atomic<long> others{0};
    std::atomic<long> limit{0};
    base::Time counted{};
    base::Duration counting_time{};
};
constinit PerProcess<Census> census;

// Counting takes longer the more there are, and gets at most one part of the time in `parts`.
void count_mappings(int parts) {
    Census& known = census.get();
    const base::Time start = base::now();
    if (start < known.counted + parts * known.counting_time) return;
    known.limit = static_cast<long>(read_number("/proc/sys/vm/max_map_count").value_or(65530));
    known.others = std::max(0L, static_cast<long>(count_lines("/proc/self/maps")) - known.ours);
    known.counted = start;
    known.counting_time = base::now() - start;
}

}  // namespace

Mapping::~Mapping() {
    if (data_ == nullptr) return;
    sys::call(SYS_munmap, data_, size_);
    --census->ours;
}

Mapping Mapping::anonymous(std::size_t size) {
    return map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

Mapping Mapping::shared_anonymous(std::size_t size) {
    return map(size, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1);
}

Mapping Mapping::shared(int fd, std::size_t size) {
    Mapping mapping = map(size, MAP_SHARED, fd);
    // Most of it is never touched.
    if (mapping) sys::call(SYS_madvise, mapping.data_, size, MADV_NOHUGEPAGE);
    return mapping;
}

Mapping Mapping::of_device(int fd, off_t offset, std::size_t size) {
    return map(size, MAP_SHARED, fd, offset);
}

Mapping Mapping::map(std::size_t size, int flags, int fd, off_t offset) {
    Mapping mapping;
    std::byte* const address = mapping.data_ = base::map_pages(size, flags, fd, offset);
    if (address == nullptr) return mapping;
    mapping.size_ = size;
    ++census->ours;
    sys::call(SYS_madvise, address, size, MADV_DONTFORK);
    sys::call(SYS_madvise, address, size, MADV_DONTDUMP);
    return mapping;
}

bool Mapping::resize(std::size_t size) {
    if (size == size_) return true;
    if (base::program_locks_memory) sys::call(SYS_munlock, data_, size_);
    const long address = sys::call(SYS_mremap, data_, size_, size, MREMAP_MAYMOVE);
    if (address < 0) return false;
    data_ = reinterpret_cast<std::byte*>(address);
    size_ = size;
    return true;
}

void Mapping::pass_to_children() const {
    sys::call(SYS_madvise, data_, size_, MADV_DOFORK);
}

void Mapping::keep_from_children() const {
    sys::call(SYS_madvise, data_, size_, MADV_DONTFORK);
}

void review_mappings() {
    count_mappings(1000);
}

bool can_spare_mappings() {
    count_mappings(100);
    return could_spare_mappings();
}

bool could_spare_mappings() {
    const Census& known = census.get();
    return known.ours < known.limit / 4 && known.ours + known.others < known.limit / 8 * 7;
}

int create_sealed_memory(Fd& fd, const char* name, std::size_t size) {
    if (sys::limit(RLIMIT_FSIZE).rlim_cur < size) return -EFBIG;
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

bool populate(const void* start, std::size_t size) {
    const auto page = static_cast<std::uintptr_t>(getpagesize());
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(start) & -page;
    const std::uintptr_t end = reinterpret_cast<std::uintptr_t>(start) + size;
    if (sys::call(SYS_madvise, first, end - first, MADV_POPULATE_WRITE) == 0) return true;
    // Linux has that since 5.14. This call reads its argument before it finds nothing to do.
    for (std::uintptr_t address = first; address < end; address += page) {
        if (sys::call(SYS_rt_sigprocmask, -1, address, nullptr, 8) == -EFAULT) return false;
    }
    return true;
}

}  // namespace rs::guest
