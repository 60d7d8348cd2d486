#include "core/guest/locking.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "core/guest/loaded_object.hpp"
#include "core/guest/small_file.hpp"

namespace rs::guest {
namespace {

struct Range {
    std::uintptr_t start;
    std::uintptr_t end;
};

Range own_image() {
    const std::span<std::byte> image =
        LoadedObject::containing(reinterpret_cast<void*>(after_locking_all)).image();
    const auto start = reinterpret_cast<std::uintptr_t>(image.data());
    const auto page = static_cast<std::uintptr_t>(getpagesize());
    return {start, (start + image.size() + page - 1) & -page};
}

// Empty if unknown.
std::vector<Range> mappings_outside(Range image) {
    std::vector<Range> ranges;
    const int result = for_each_line("/proc/self/maps", [&](std::string_view line) {
        const std::uintptr_t start = number_after(line, "", 16).value_or(0);
        const std::uintptr_t end = number_after(line, "-", 16).value_or(0);
        if (start < image.start) ranges.push_back({start, std::min(end, image.start)});
        if (end > image.end) ranges.push_back({std::max(start, image.end), end});
    });
    return result == 0 ? ranges : std::vector<Range>{};
}

// The kernel has refused for the size of the whole address space.
int lock_one_by_one(int flags) {
    const std::vector<Range> ranges = mappings_outside(own_image());
    const std::size_t size = std::transform_reduce(ranges.begin(), ranges.end(), 0UL, std::plus(),
                                                   [](Range it) { return it.end - it.start; });
    if (size == 0 || size > sys::limit(RLIMIT_MEMLOCK).rlim_cur) return -ENOMEM;
    sys::call(SYS_munlockall);
    // As in mlockall, one that cannot be faulted in is no error.
    for (const auto [start, end] : ranges)
        sys::call(SYS_mlock2, start, end - start, (flags & MCL_ONFAULT) != 0 ? MLOCK_ONFAULT : 0);
    return (flags & MCL_FUTURE) != 0 ? sys::call_int(SYS_mlockall, flags & ~MCL_CURRENT) : 0;
}

}  // namespace

int after_locking_all(int flags, int result) {
    if ((flags & MCL_CURRENT) == 0) return result;
    if (result == -ENOMEM) return lock_one_by_one(flags);
    if (const Range image = own_image(); result == 0)
        sys::call(SYS_munlock, image.start, image.end - image.start);
    return result;
}

}  // namespace rs::guest
