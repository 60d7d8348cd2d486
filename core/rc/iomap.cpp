#include "core/rc/iomap.hpp"

#include <algorithm>

namespace rs::rc {

off_t Iomaps::map(Link& link, void* buffer, std::size_t length, bool writable, off_t offset) {
    if (length == 0 || (writable && length > UINT32_MAX)) return -EINVAL;
    const auto address = reinterpret_cast<std::uintptr_t>(buffer);
    if (offset == -1) offset = static_cast<off_t>(address);
    if (offset < 0) return -EINVAL;
    const base::Ref<verbs::Domain> domain = link.live_domain();
    if (!domain) return -ENOTCONN;

    Mapped mapped{{static_cast<std::byte*>(buffer), length}, {}, {}};
    if (writable) {
        taken_.resize(link.inspect([](Protocol& it) { return it.peer_iomap_entries(); }));
        mapped.index = std::find(taken_.begin(), taken_.end(), false) - taken_.begin();
        if (*mapped.index == taken_.size()) return -ENOMEM;
    }
    const verbs::Access access = writable ? verbs::Access::remote_write : verbs::Access::local_read;
    if (const int error = mapped.region.open(*domain, buffer, length, access)) {
        return error == -ENOBUFS ? -ENOMEM : error;
    }
    if (mapped_.size() == mapped_.capacity()) mapped_.reserve(2 * mapped_.size() + 1);
    if (const std::optional<std::uint32_t> index = mapped.index) {
        const IomapEntry entry{static_cast<std::uint64_t>(offset),
                               {address, mapped.region.rkey(), static_cast<std::uint32_t>(length)}};
        link.change([&](Protocol& protocol) { protocol.announce(*index, entry); });
        taken_[*index] = true;
    }
    mapped_.push_back(std::move(mapped));
    return offset;
}

int Iomaps::unmap(Link& link, void* buffer, std::size_t length) {
    const auto found = std::find_if(mapped_.begin(), mapped_.end(), [&](const Mapped& mapped) {
        return mapped.bytes.data() == buffer && mapped.bytes.size() == length;
    });
    if (found == mapped_.end()) return -EINVAL;
    if (const std::optional<std::uint32_t> index = found->index) {
        link.change([&](Protocol& protocol) { protocol.announce(*index, {}); });
        taken_[*index] = false;
    }
    mapped_.erase(found);
    return 0;
}

Buffer Iomaps::find(std::span<std::byte> bytes) const {
    for (const Mapped& mapped : mapped_) {
        const std::size_t skipped = reinterpret_cast<std::uintptr_t>(bytes.data()) -
                                    reinterpret_cast<std::uintptr_t>(mapped.bytes.data());
        if (skipped >= mapped.bytes.size()) continue;
        return {bytes.data(), std::min(bytes.size(), mapped.bytes.size() - skipped),
                mapped.region.lkey(), 0};
    }
    return {};
}

}  // namespace rs::rc
