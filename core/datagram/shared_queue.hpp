#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <span>

#include "core/base/address.hpp"
#include "core/guest/mapping.hpp"
#include "core/ud/headers.hpp"

namespace rs::datagram {

// Unread datagrams that a native socket's owner has left for whichever holder reads next. Forked
// children share it, and so do the programs that inherit the socket.
class SharedQueue {
public:
    struct Entry {
        [[nodiscard]] ud::Bytes payload() const { return {bytes, std::min(size, sizeof bytes)}; }

        base::Address source;
        std::size_t size;
        std::byte bytes[ud::UdpHeader::max_packet];
    };

    SharedQueue() = default;
    SharedQueue(const SharedQueue&) = delete;
    SharedQueue& operator=(const SharedQueue&) = delete;
    ~SharedQueue() { close(); }

    // False if memory is short. Its pages cost nothing until they are used.
    bool open(int socket);
    void close();
    // From then on only forked children can share it.
    void close_file() { file_.reset(); }
    // Whether its file stays open across exec, which also tells that the socket is native.
    void bequeath(bool inherited) const;
    // The inode of the socket that `fd` is such a file for.
    static std::optional<ino_t> socket_of(int fd);
    bool inherit(int fd);

    [[nodiscard]] bool is_open() const { return static_cast<bool>(memory_); }
    [[nodiscard]] bool empty() const { return !memory_ || layout().taken == layout().added; }

    // Adds an entry if there is room, no other process is adding one, and `fill` returns true.
    template <typename Fill>
    bool add(Fill fill) {
        Layout& queue = layout();
        if (queue.adding.exchange(true)) return false;
        const std::uint64_t place = queue.added;
        const bool adds = place - queue.taken < capacity && fill(queue.entries[place % capacity]);
        if (adds) queue.added = place + 1;
        queue.adding = false;
        return adds;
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

    static constexpr std::uint64_t mark = 0x3271'6472'6c70'7372;  // ends in the layout's version

    struct Label {
        std::uint64_t mark;
        ino_t socket;
    };
    struct Layout {
        Label label;
        std::atomic<bool> adding;
        std::atomic<std::uint64_t> added;
        std::atomic<std::uint64_t> taken;
        Entry entries[capacity];
    };

    [[nodiscard]] Layout& layout() const { return *reinterpret_cast<Layout*>(memory_.data()); }

    guest::Mapping memory_;
    guest::HereditaryFd file_;
};

}  // namespace rs::datagram
