#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/guest/mapping.hpp"
#include "core/socket/cursor.hpp"

namespace rs::datagram {

// Copies of the datagrams that a socket has last sent by UD, in case their receiver recalls them.
// It fills two halves in turn, so it always has at least a half's worth.
class Retained {
public:
    // More than a receiver's kernel queue holds by default.
    static constexpr std::size_t half = 256 << 10;

    struct Entry {
        std::uint64_t ticket;
        std::uint32_t sequence;
        std::uint16_t size;
        bool resent = false;

        [[nodiscard]] const void* payload() const { return this + 1; }
    };

    // False if memory is short.
    bool open() {
        if (!memory_) memory_ = guest::Mapping::anonymous(2 * half);
        return static_cast<bool>(memory_);
    }

    void add(std::uint64_t ticket, std::uint32_t sequence, Cursor payload) {
        const auto size = static_cast<std::uint16_t>(payload.remaining());
        if (used_[newer_] + room_for(size) > half) used_[newer_ ^= 1] = 0;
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
    static std::size_t room_for(std::size_t size) { return sizeof(Entry) + (size + 7) / 8 * 8; }
    [[nodiscard]] std::byte* at(unsigned which, std::size_t offset) const {
        return memory_.data() + which * half + offset;
    }

    guest::Mapping memory_;
    std::array<std::size_t, 2> used_{};
    unsigned newer_ = 0;
};

}  // namespace rs::datagram
