#include "core/rc/inbound.hpp"

#include <boost/config.hpp>

namespace rs::rc {

void Inbound::set_window(const Buffer& window, unsigned parts) {
    window_ = window;
    part_size_ = window.size / parts;
    next_offset_ = 0;
    failed_at_ = UINT64_MAX;
}

bool Inbound::uses(const std::byte* memory, std::size_t size) const {
    for (unsigned index = reading_; index != end_; ++index) {
        const std::byte* data = parts_[index % parts_.size()].data;
        if (data >= memory && data < memory + size) return true;
    }
    return false;
}

std::optional<Slot> Inbound::publish(unsigned slots) {
    failed_at_ = state();
    if (end_ - filling_ >= std::min(slots, max_unfilled)) return {};
    const Buffer part = window_.part(next_offset_, part_size_);
    if (end_ - reading_ == parts_.size() || uses(part.data, part.size)) return {};
    at(end_++) = {part.data, part_size_, 0};
    next_offset_ += part_size_;
    if (next_offset_ + part_size_ > window_.size) next_offset_ = 0;
    return part.as_slot();
}

bool Inbound::on_data(std::uint32_t count) {
    if (starved()) return false;
    Part& part = at(filling_);
    if (count == 0 || count > part.size - part.filled) return false;
    part.filled += count;
    if (part.filled == part.size) ++filling_;
    received_ += count;
    discard_excess();
    return true;
}

void Inbound::drop_unfilled() {
    if (!starved() && at(filling_).filled != 0) {
        Part& part = at(filling_++);
        part.size = part.filled;
    }
    end_ = filling_;
    failed_at_ = UINT64_MAX;
    free_bytes(0);
}

std::size_t Inbound::read(Cursor& data, ReadMode mode, std::size_t skip) {
    if (mode != ReadMode::peek) skip = 0;
    if (readable() <= skip) return 0;
    const std::size_t total = std::min(readable() - skip, data.remaining());
    if (mode == ReadMode::discard) {
        data.advance(total);
    } else {
        Cursor rest = data;  // a bad buffer throws, and `data` must then not have moved
        std::size_t offset = read_offset_ + skip;
        for (std::size_t index = reading_, left = total; left != 0; ++index) {
            const Part& part = at(index);
            if (offset >= part.filled) {
                offset -= part.filled;
                continue;
            }
            const std::size_t size = std::min<std::size_t>(left, part.filled - offset);
            rest.fill_from(part.data + offset, size);
            left -= size;
            offset = 0;
        }
        data = rest;
    }
    if (mode != ReadMode::peek) {
        consumed_ += total;
        free_bytes(total);
        discard_excess();
    }
    return total;
}

void Inbound::end_at(std::uint64_t offset) {
    limit_ = std::min(limit_, offset);
    discard_excess();
}

void Inbound::resume() {
    end_at(consumed_);
    consumed_ = received_;
    limit_ = UINT64_MAX;
}

void Inbound::discard_excess() {
    if (BOOST_UNLIKELY(consumed_ >= limit_)) free_bytes(received_ - freed_);
}

void Inbound::free_bytes(std::size_t count) {
    freed_ += count;
    count += read_offset_;
    while (reading_ != filling_ && count >= at(reading_).size) count -= at(reading_++).size;
    read_offset_ = count;
}

}  // namespace rs::rc
