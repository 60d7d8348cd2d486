#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <span>

#include "config/settings.hpp"
#include "core/base/address.hpp"
#include "core/guest/mapping.hpp"
#include "core/ud/queue_pair.hpp"

namespace rs::datagram {

// Unread datagrams that a socket's owner has left for whichever holder reads next. Forked children
// share it, and so do the programs that inherit the socket.
class SharedQueue {
public:
    struct Entry {
        [[nodiscard]] ud::Bytes payload() const { return {bytes, std::min(size, sizeof bytes)}; }

        base::Address source;
        std::size_t size;
        std::atomic<std::uint16_t> kernel_before;  // as in the Inbox
        std::byte bytes[4096];                     // the largest RDMA MTU
    };
    struct Label {
        std::uint64_t mark;
        ino_t socket;
        config::Handshake handshake;
    };

    SharedQueue() = default;
    SharedQueue(const SharedQueue&) = delete;
    SharedQueue& operator=(const SharedQueue&) = delete;
    ~SharedQueue() { close(); }

    // False if memory is short. Its pages cost nothing until they are used.
    bool open(int socket, config::Handshake handshake);
    void close();
    // From then on only forked children can share it.
    void close_file() { file_.reset(); }
    // Whether its file stays open across exec.
    void bequeath(bool inherited) const;
    // If `fd` is such a file.
    static std::optional<Label> label_of(int fd);
    bool inherit(int fd);

    [[nodiscard]] bool is_open() const { return static_cast<bool>(memory_); }
    [[nodiscard]] bool empty() const { return !memory_ || layout().taken == layout().added; }

    // False if there is no room, or another process is adding one.
    bool add(const ud::Message& message);
    // Whether the oldest entry is behind some in the kernel's queue.
    [[nodiscard]] bool waits() const { return entry(layout().taken).kernel_before != 0; }
    void stop_waiting() { entry(layout().taken).kernel_before = 0; }
    // A datagram was read from the kernel.
    void kernel_read(const base::Address& source);

    // Shows `read` the oldest entry, and the next if another process takes that one meanwhile.
    // False if there is none.
    template <typename Read>
    bool take(bool peek, Read read) {
        if (!memory_) return false;
        Layout& queue = layout();
        for (std::uint64_t place = queue.taken; place != queue.added;) {
            read(entry(place));
            if (queue.taken.compare_exchange_strong(place, place + (peek ? 0 : 1))) return true;
        }
        return false;
    }

private:
    static constexpr std::size_t capacity = ud::Depths::most;

    static constexpr std::uint64_t mark = 0x3371'6472'6c70'7372;  // ends in the layout's version

    struct Layout {
        Label label;
        std::atomic<bool> adding;
        std::atomic<std::uint64_t> added;
        std::atomic<std::uint64_t> taken;
        Entry entries[capacity];
    };

    [[nodiscard]] Layout& layout() const { return *reinterpret_cast<Layout*>(memory_.data()); }
    [[nodiscard]] Entry& entry(std::uint64_t place) const {
        return layout().entries[place % capacity];
    }

    guest::Mapping memory_;
    guest::HereditaryFd file_;
};

}  // namespace rs::datagram
