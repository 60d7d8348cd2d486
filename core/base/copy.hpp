// Copying a stream's bytes.
#pragma once

#include <boost/config.hpp>
#include <cstddef>
#include <cstring>

namespace rs::base {

#if defined(__x86_64__)
inline constexpr bool can_copy_past_cache = true;
#else
inline constexpr bool can_copy_past_cache = false;
#endif

// memcpy, where the compiler cannot see that it never throws: the handler of a fault in it may. See
// guest/bad_buffer.hpp. A call to libc goes through a pointer anyway.
using CopyCall = void* (*)(void*, const void*, std::size_t);
inline constinit volatile CopyCall throwing_memcpy = std::memcpy;

void copy_large(std::byte* target, const std::byte* source, std::size_t size);

// memcpy, but for one case in which that is very slow.
BOOST_FORCEINLINE void copy(std::byte* target, const std::byte* source, std::size_t size) {
    constexpr std::size_t large = 2048;
    if (BOOST_LIKELY(size < large)) {
        throwing_memcpy(target, source, size);
    } else {
        copy_large(target, source, size);
    }
}

// Writes to memory and not to this CPU's cache. Later stores are seen after these.
void copy_past_cache(std::byte* target, const std::byte* source, std::size_t size);

}  // namespace rs::base
