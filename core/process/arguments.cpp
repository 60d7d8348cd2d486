#include "core/process/arguments.hpp"

#include <climits>

#include "core/guest/bad_buffer.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/signals.hpp"
#include "core/process/sockets.hpp"

namespace rs::process {
namespace {

void read_each_page(const void* start, std::size_t size) {
    constexpr std::size_t smallest_page = 4096;
    const auto* bytes = static_cast<const volatile char*>(start);
    for (std::size_t at = 0; at < size; at += smallest_page) static_cast<void>(bytes[at] + 0);
    static_cast<void>(bytes[size - 1] + 0);
}

void rewrite_ends(const void* start, std::size_t size) {
    auto* bytes = static_cast<volatile char*>(const_cast<void*>(start));
    for (const std::size_t at : {std::size_t{0}, size - 1}) bytes[at] = bytes[at];
}

// As base::throwing_memcpy.
using Trial = void (*)(const void*, std::size_t);
constinit volatile Trial throwing_read = read_each_page;
constinit volatile Trial throwing_write = rewrite_ends;

// A handler that is not worth a trial of the seccomp filter.
[[gnu::cold]] bool start_catching_faults() {
    // rdma-core's calls come here under the lock that looking for a filter takes.
    if (guest::this_thread.foreign_depth != 0) return false;
    if (!is_filtered() && !guest::in_vfork_child() && guest::lanes_are_known_survivable())
        guest::catch_memory_faults();
    return guest::catches_memory_faults;
}

BOOST_FORCEINLINE bool survives(Trial trial, const void* start, std::size_t size) {
    if (size == 0) return true;
    if (start == nullptr) return false;
    if (BOOST_UNLIKELY(!guest::catches_memory_faults) && !start_catching_faults()) return true;
    iovec range{const_cast<void*>(start), size};
    const msghdr message{nullptr, 0, &range, 1, nullptr, 0, 0};
    const guest::Critical critical;
    try {
        const guest::CopyingScope scope(message);
        trial(start, size);
        return true;
    } catch (const guest::BadBuffer&) {
        return false;
    }
}

BOOST_FORCEINLINE bool can_read(const void* start, std::size_t size) {
    return survives(throwing_read, start, size);
}

}  // namespace

bool is_writable(epoll_event* event) {
    return survives(throwing_write, event, sizeof *event);
}

[[gnu::hot]] bool is_readable(const iovec* vectors, std::size_t count) {
    return count > IOV_MAX || can_read(vectors, count * sizeof *vectors);
}

[[gnu::hot]] bool is_readable(const msghdr* message, Direction direction) {
    if (!can_read(message, sizeof *message) || !is_readable(message->msg_iov, message->msg_iovlen))
        return false;
    if (message->msg_name != nullptr && message->msg_namelen > INT_MAX) return false;
    if (direction == Direction::receive) return true;
    const std::size_t name_size =
        message->msg_name != nullptr
            ? std::min<std::size_t>(message->msg_namelen, sizeof(sockaddr_storage))
            : 0;
    return can_read(message->msg_name, name_size) && message->msg_controllen <= INT_MAX &&
           can_read(message->msg_control, message->msg_controllen);
}

unsigned count_readable(const mmsghdr* messages, unsigned count, Direction direction) {
    unsigned readable = 0;
    while (readable < count && can_read(messages + readable, sizeof *messages) &&
           is_readable(&messages[readable].msg_hdr, direction)) {
        ++readable;
    }
    return readable;
}

}  // namespace rs::process
