#include "core/guest/heap.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/base/pages.hpp"
#include "core/base/sys.hpp"
#include "core/guest/fork.hpp"

namespace rs::guest {
namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t largest_fine = 4096;  // above it, sizes are powers of two
constexpr std::size_t largest_pooled = 1 << 20;
constexpr std::size_t class_count = largest_fine / cache_line + 9;
// Small enough that the first touch cannot fault in a transparent huge page.
constexpr std::size_t first_arena_size = 512 << 10;
constexpr std::size_t arena_size = largest_pooled;

struct Header {
    std::size_t size;
    std::size_t offset;  // from the block's start to the caller's memory
};

struct FreeBlock {
    FreeBlock* next;
};

std::size_t round_up(std::size_t size) {
    return BOOST_LIKELY(size <= largest_fine) ? (size + cache_line - 1) & ~(cache_line - 1)
                                              : std::bit_ceil(size);
}

std::size_t class_of(std::size_t rounded) {
    if (BOOST_LIKELY(rounded <= largest_fine)) return rounded / cache_line;
    return largest_fine / cache_line +
           static_cast<std::size_t>(std::countr_zero(rounded / largest_fine));
}

alignas(cache_line) constinit std::byte first_arena[first_arena_size]{};
constinit std::atomic<std::size_t> first_arena_used{0};

// A forked child drops the free lists, so that fork needs no lock on them.
struct Heap {
    Mutex mutex;
    FreeBlock* general[class_count]{};
    FreeBlock* stable[class_count]{};
    std::byte* spare = nullptr;
    std::size_t spare_size = 0;

    std::byte* take(FreeBlock** lists, std::size_t rounded) {
        const Lock lock(mutex);
        FreeBlock*& list = lists[class_of(rounded)];
        if (BOOST_LIKELY(list != nullptr))
            return reinterpret_cast<std::byte*>(std::exchange(list, list->next));
        if (first_arena_used + rounded <= first_arena_size) {
            return first_arena + first_arena_used.fetch_add(rounded);
        }
        if (spare_size < rounded) {
            std::byte* arena = base::map_pages(arena_size);
            if (arena == nullptr) return nullptr;
            spare = arena;
            spare_size = arena_size;
        }
        spare_size -= rounded;
        return std::exchange(spare, spare + rounded);
    }

    void give(FreeBlock** lists, void* memory, std::size_t rounded) {
        const Lock lock(mutex);
        FreeBlock*& list = lists[class_of(rounded)];
        list = new (memory) FreeBlock{list};
    }
};

constinit PerProcess<Heap> heap;

}  // namespace

[[gnu::hot]] void* allocate(std::size_t size, std::size_t alignment) {
    if (size > std::size_t{1} << 46) return nullptr;
    std::size_t total = size + std::max(alignment, sizeof(Header));
    std::byte* block = nullptr;
    if (BOOST_UNLIKELY(total > largest_pooled)) {
        block = base::map_pages(total);
    } else {
        total = round_up(total);
        block = heap->take(heap->general, total);
    }
    if (block == nullptr) return nullptr;
    const auto start = reinterpret_cast<std::uintptr_t>(block);
    const std::size_t offset =
        ((start + sizeof(Header) + alignment - 1) & ~(alignment - 1)) - start;
    new (block + offset - sizeof(Header)) Header{total, offset};
    return block + offset;
}

[[gnu::hot]] void deallocate(void* memory) {
    if (memory == nullptr) return;
    const Header header = static_cast<Header*>(memory)[-1];
    std::byte* block = static_cast<std::byte*>(memory) - header.offset;
    if (BOOST_UNLIKELY(header.size > largest_pooled)) {
        sys::call(SYS_munmap, block, header.size);
    } else {
        heap->give(heap->general, block, header.size);
    }
}

[[gnu::hot]] void* allocate_stable(std::size_t size) {
    return size > largest_fine ? nullptr : heap->take(heap->stable, round_up(size));
}

[[gnu::hot]] void deallocate_stable(void* memory, std::size_t size) {
    heap->give(heap->stable, memory, round_up(size));
}

}  // namespace rs::guest
