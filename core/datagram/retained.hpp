#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/guest/mapping.hpp"
#include "core/socket/cursor.hpp"
#include "core/ud/queue_pair.hpp"

namespace rs::datagram {

// Copies of the datagrams that a socket has last sent by UD, in case their receiver recalls them.
// It fills two halves in turn, so it always has at least a half's worth: as many datagrams as any
// of its receivers holds, and no less than 256 KiB, since they share it.
class Retained {
public:
    struct Entry {
        std::uint64_t ticket;
        std::uint32_t sequence;
        std::uint16_t size;
        bool resent = false;

        [[nodiscard]] const void* payload() const { return this + 1; }
    };

    // For a receiver that holds `count` datagrams of up to `size` bytes. False if memory is short.
    bool reserve(std::size_t count, std::size_t size) {
        least_count_ = std::max(least_count_, std::min<std::size_t>(count, ud::Depths::most));
        const std::size_t wanted = least_bytes + least_count_ * room_for(size);
        if (wanted <= half_) return true;
        guest::Mapping larger = guest::Mapping::anonymous(2 * wanted);
        if (!larger) return false;
        for (const unsigned which : {0, 1})
            std::copy_n(at(which, 0), used_[which], larger.data() + which * wanted);
        memory_ = std::move(larger);
        half_ = wanted;
        return true;
    }

    void add(std::uint64_t ticket, std::uint32_t sequence, Cursor payload) {
        const auto size = static_cast<std::uint16_t>(payload.remaining());
        const std::size_t limit = count_ < least_count_ ? half_ : least_bytes;
        if (used_[newer_] + room_for(size) > limit) used_[newer_ ^= 1] = count_ = 0;
        ++count_;
        auto* entry = new (at(newer_, used_[newer_])) Entry{ticket, sequence, size};
        payload.copy_to(reinterpret_cast<std::byte*>(entry + 1), size);
        used_[newer_] += room_for(size);
    }

    // Oldest first, until `visit` returns false.
    template <typename Visit>
    void for_each(Visit visit) {
        for (const unsigned which : {newer_ ^ 1, newer_}) {
            for (std::size_t offset = 0; offset < used_[which];) {
                auto& entry = *reinterpret_cast<Entry*>(at(which, offset));
                if (!visit(entry)) return;
                offset += room_for(entry.size);
            }
        }
    }

private:
    static constexpr std::size_t least_bytes = 256 << 10;

    static std::size_t room_for(std::size_t size) { return sizeof(Entry) + (size + 7) / 8 * 8; }
    [[nodiscard]] std::byte* at(unsigned which, std::size_t offset) const {
        return memory_.data() + which * half_ + offset;
    }

    guest::Mapping memory_;
    std::array<std::size_t, 2> used_{};
    std::size_t half_ = 0;
    std::size_t least_count_ = 0;
    std::size_t count_ = 0;  // in the newer half
    unsigned newer_ = 0;
};

}  // namespace rs::datagram
