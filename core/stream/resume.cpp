#include "core/stream/resume.hpp"

namespace rs::stream {

std::uint64_t Resume::send_backlog(std::uint64_t offset, const msghdr& ancillary) {
    const std::uint64_t end = lane().written();
    if (offset == end) return offset;
    for (bool room = true; room && offset < end;) {
        // Enough for two rings that both wrap, so that no stop can come between their pieces.
        iovec pieces[4];
        std::size_t length = 0;
        for (iovec& piece : pieces) {
            if (offset + length == end) break;
            const std::span<const std::byte> bytes = lane().retained(offset + length);
            piece = {const_cast<std::byte*>(bytes.data()), bytes.size()};
            length += bytes.size();
        }
        const std::size_t count = carrier_.resend(Cursor(pieces, length), ancillary);
        offset += count;
        room = count == length;
    }
    // No later write may come to push them out.
    tcp::push(carrier_.fd());
    return offset;
}

}  // namespace rs::stream
