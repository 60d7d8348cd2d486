#include "core/base/copy.hpp"

#include <algorithm>
#include <cstdint>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace rs::base {

#if defined(__x86_64__)
namespace {

constexpr std::size_t line_size = 64;
constexpr std::size_t alias_period = 4096;

// `store` fills the target's whole cache lines, a quarter at a time.
template <typename Store>
void copy_by_lines(std::byte* target, const std::byte* source, std::size_t size, Store store) {
    std::size_t done = std::min(size, -reinterpret_cast<std::uintptr_t>(target) % line_size);
    throwing_memcpy(target, source, done);
    for (; size - done >= line_size; done += line_size) {
        const auto* from = reinterpret_cast<const __m128i*>(source + done);
        auto* to = reinterpret_cast<__m128i*>(target + done);
        const __m128i parts[] = {_mm_loadu_si128(from), _mm_loadu_si128(from + 1),
                                 _mm_loadu_si128(from + 2), _mm_loadu_si128(from + 3)};
        store(to, parts[0]);
        store(to + 1, parts[1]);
        store(to + 2, parts[2]);
        store(to + 3, parts[3]);
    }
    throwing_memcpy(target + done, source + done, size - done);
}

}  // namespace

// glibc copies such sizes with `rep movsb`. On AMD's Zen that is up to twenty times slower when the
// target is just ahead of the source in its page.
void copy_large(std::byte* target, const std::byte* source, std::size_t size) {
    const std::uintptr_t ahead =
        (reinterpret_cast<std::uintptr_t>(target) - reinterpret_cast<std::uintptr_t>(source)) %
        alias_period;
    if (ahead == 0 || ahead >= line_size) {
        throwing_memcpy(target, source, size);
    } else {
        copy_by_lines(target, source, size,
                      [](__m128i* to, __m128i part) { _mm_store_si128(to, part); });
    }
}

void copy_past_cache(std::byte* target, const std::byte* source, std::size_t size) {
    copy_by_lines(target, source, size,
                  [](__m128i* to, __m128i part) { _mm_stream_si128(to, part); });
    _mm_sfence();
}
#else
void copy_large(std::byte* target, const std::byte* source, std::size_t size) {
    throwing_memcpy(target, source, size);
}

void copy_past_cache(std::byte* target, const std::byte* source, std::size_t size) {
    throwing_memcpy(target, source, size);
}
#endif

}  // namespace rs::base
