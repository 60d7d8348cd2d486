// RLIMIT_MEMLOCK. The kernel's own count is used, because it includes what a card pins for its
// queues, whole pages of any size, and whatever the program has pinned itself.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rs::verbs {

// At one moment. Get one from api().pinning(), which needs no library.
struct Pinning {
    [[nodiscard]] bool has_room(std::size_t size) const { return used + size <= limit; }
    // Whether `size` more bytes leave enough for those who need it more. Of 8 MiB, that is what
    // 180 lanes start with on a card.
    [[nodiscard]] bool can_spare(std::size_t size) const { return used + size <= limit / 8 * 3; }

    std::size_t limit = SIZE_MAX;
    std::size_t used = 0;
};

Pinning read_pinning();
// Its limit alone. That opens no file, so it may be asked while descriptors are being made.
std::size_t pinning_limit();

}  // namespace rs::verbs
