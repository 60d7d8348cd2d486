// The library's allocator. Hooks run inside signal handlers and inside malloc, so they cannot call
// malloc; and the first thousand connections cost no system call.
#pragma once

#include <cstddef>

namespace rs::guest {

// Null if memory is short.
void* allocate(std::size_t size, std::size_t alignment);
void deallocate(void* memory);

// Cache-line-aligned blocks of up to 4 KiB that are never unmapped, and only ever handed out again
// by this function. All but their first eight bytes keep their contents while free.
void* allocate_stable(std::size_t size);
void deallocate_stable(void* memory, std::size_t size);

}  // namespace rs::guest
