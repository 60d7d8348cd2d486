#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstddef>

#include "core/base/sys.hpp"

namespace rs::base {

// Set once the program has called mlockall. Until then we unlock nothing, because sandboxes kill
// on munlock.
inline constinit std::atomic<bool> program_locks_memory{false};

// Read-write pages that are not charged to the program's RLIMIT_MEMLOCK. Null on failure.
inline std::byte* map_pages(std::size_t size, int flags = MAP_PRIVATE | MAP_ANONYMOUS, int fd = -1,
                            off_t offset = 0) {
    constexpr int read_write = PROT_READ | PROT_WRITE;
    const bool locks = program_locks_memory;
    // Without access at first, or all of it would be faulted in.
    const long address =
        sys::call(SYS_mmap, nullptr, size, locks ? PROT_NONE : read_write, flags, fd, offset);
    if (address < 0) return nullptr;
    if (locks && (sys::call(SYS_munlock, address, size) < 0 ||
                  sys::call(SYS_mprotect, address, size, read_write) < 0)) {
        sys::call(SYS_munmap, address, size);
        return nullptr;
    }
    return reinterpret_cast<std::byte*>(address);
}

}  // namespace rs::base
