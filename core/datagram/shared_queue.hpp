#pragma once

#include <algorithm>
#include <atomic>
#include <span>

#include "core/base/address.hpp"
#include "core/guest/mapping.hpp"
#include "core/ud/headers.hpp"

namespace rs::datagram {

// Unread datagrams that a native socket's owner has left for whichever holder reads next. Forked
// children share it. Only the process that has claimed the socket adds to it.
class SharedQueue {
public:
    struct Entry {
        [[nodiscard]] ud::Bytes payload() const { return {bytes, std::min(size, sizeof bytes)}; }

        base::Address source;
        std::size_t size;
        std::byte bytes[ud::UdpHeader::max_packet];
    };

    // False if memory is short. Its pages cost nothing until they are used.
    bool open() {
        if (memory_) return true;
        memory_ = guest::Mapping::shared_anonymous(sizeof(Layout));
        if (memory_) memory_.pass_to_children();
        return is_open();
    }
    void close() { memory_ = {}; }
    [[nodiscard]] bool is_open() const { return static_cast<bool>(memory_); }
    [[nodiscard]] bool empty() const { return !memory_ || layout().taken == layout().added; }

    // Adds an entry if there is room, and `fill` returns true for it.
    template <typename Fill>
    bool add(Fill fill) {
        Layout& queue = layout();
        const std::uint64_t place = queue.added;
        if (place - queue.taken >= capacity || !fill(queue.entries[place % capacity])) return false;
        queue.added = place + 1;
        return true;
    }

    // Shows `read` the oldest entry, and the next if another process takes that one meanwhile.
    // False if there is none.
    template <typename Read>
    bool take(bool peek, Read read) {
        if (!memory_) return false;
        Layout& queue = layout();
        for (std::uint64_t place = queue.taken; place != queue.added;) {
            read(queue.entries[place % capacity]);
            if (queue.taken.compare_exchange_strong(place, place + (peek ? 0 : 1))) return true;
        }
        return false;
    }

private:
    // As many as a queue pair has receive buffers.
    static constexpr std::size_t capacity = 4096;

    struct Layout {
        std::atomic<std::uint64_t> added;
        std::atomic<std::uint64_t> taken;
        Entry entries[capacity];
    };

    [[nodiscard]] Layout& layout() const { return *reinterpret_cast<Layout*>(memory_.data()); }

    guest::Mapping memory_;
};

}  // namespace rs::datagram
