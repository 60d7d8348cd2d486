// The program's buffers that riomap has registered on one connection. Under the socket's lock.
#pragma once

#include <optional>
#include <vector>

#include "core/rc/link.hpp"

namespace rs::rc {

class Iomaps {
public:
    // As Connection::iomap and iounmap.
    off_t map(Link& link, void* buffer, std::size_t length, bool writable, off_t offset);
    int unmap(Link& link, void* buffer, std::size_t length);
    // As much of the start of `bytes` as lies in one mapped buffer.
    [[nodiscard]] Buffer find(std::span<std::byte> bytes) const;

private:
    struct Mapped {
        std::span<std::byte> bytes;
        std::optional<std::uint32_t> index;  // in the peer's table
        verbs::Region region;
    };

    std::vector<Mapped> mapped_;
    std::vector<bool> taken_;  // by index
};

}  // namespace rs::rc
