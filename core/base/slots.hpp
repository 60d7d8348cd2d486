#pragma once

#include <sys/mman.h>

#include <atomic>
#include <boost/config.hpp>

#include "core/base/pages.hpp"
#include "core/base/sys.hpp"

namespace rs::base {

// A pointer for each descriptor number, with a lock-free look-up and no ceiling. For statics only:
// it counts on untouched zero pages costing nothing.
template <typename T>
class Slots {
public:
    using Slot = std::atomic<T*>;

    [[nodiscard, gnu::hot]] T* get(int fd) const {
        const auto index = static_cast<unsigned>(fd);
        if (BOOST_LIKELY(index < first_size)) return first_[index].load(std::memory_order_acquire);
        const Slot* block = fd < 0 ? nullptr : blocks_[index / block_size].load();
        return block == nullptr ? nullptr : block[index % block_size].load();
    }

    // Null if memory is short.
    Slot* slot(int fd) {
        const auto index = static_cast<unsigned>(fd);
        for (int end = end_;
             BOOST_UNLIKELY(fd >= end) && !end_.compare_exchange_weak(end, fd + 1);) {
        }
        if (index < first_size) return &first_[index];
        Slot* block = ensure(blocks_[index / block_size]);
        return block == nullptr ? nullptr : &block[index % block_size];
    }

    // The lowest number from `fd` on that has a pointer, or -1.
    [[nodiscard, gnu::hot]] int next(int fd) const {
        for (const int end = end_; fd < end; ++fd) {
            if (get(fd) != nullptr) return fd;
        }
        return -1;
    }

    // One more than the highest number that has had a pointer.
    [[nodiscard]] int end() const { return end_; }

private:
    // A library of over 2 MiB gets page tables of its own, which every process start pays for.
    static constexpr unsigned first_size = 1U << 14;
    static constexpr unsigned block_size = 1U << 17;
    static constexpr std::size_t block_bytes = block_size * sizeof(Slot);

    static Slot* ensure(std::atomic<Slot*>& entry) {
        Slot* block = entry.load();
        if (block != nullptr) return block;
        std::byte* const address = map_pages(block_bytes);
        if (address == nullptr) return nullptr;
        if (!entry.compare_exchange_strong(block, reinterpret_cast<Slot*>(address))) {
            sys::call(SYS_munmap, address, block_bytes);
        }
        return entry.load();
    }

    std::atomic<int> end_{0};
    alignas(64) Slot first_[first_size]{};
    std::atomic<Slot*> blocks_[(1U << 31) / block_size]{};
};

}  // namespace rs::base
