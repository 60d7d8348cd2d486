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

void copy_large(std::byte* target, const std::byte* source, std::size_t size);

// memcpy, but for one case in which that is very slow.
BOOST_FORCEINLINE void copy(std::byte* target, const std::byte* source, std::size_t size) {
    constexpr std::size_t large = 2048;
    if (BOOST_LIKELY(size < large)) {
        // Knowing the bound, GCC would use `rep movs`, which takes 15 ns to start.
        if (!__builtin_constant_p(size)) asm("" : "+r"(size));
        std::memcpy(target, source, size);
    } else {
        copy_large(target, source, size);
    }
}

// Writes to memory and not to this CPU's cache. Later stores are seen after these.
void copy_past_cache(std::byte* target, const std::byte* source, std::size_t size);

}  // namespace rs::base
