#include "core/rc/outbound.hpp"

#include <cstring>

namespace rs::rc {

void SendRing::set_memory(const Buffer& memory) {
    for (std::uint64_t offset = released(); offset < written_;) {
        const Buffer source = from(offset);
        const std::size_t position = offset & (memory.size - 1);
        const std::size_t size = std::min(source.size, memory.size - position);
        std::memcpy(memory.data + position, source.data, size);
        offset += size;
    }
    memory_ = memory;
    moved_at_ = posted_;
}

void SendRing::write(Cursor& data, std::size_t count) {
    const std::size_t position = written_ & (memory_.size - 1);
    const std::size_t first = std::min(count, memory_.size - position);
    Cursor rest = data;  // a bad buffer throws, and `data` must then not have moved
    rest.copy_to(memory_.data + position, first);
    rest.copy_to(memory_.data, count - first);
    data = rest;
    written_ += count;
}

Buffer SendRing::take(std::size_t limit) {
    Buffer taken = from(posted_);
    taken.size = std::min(taken.size, limit);
    posted_ += taken.size;
    return taken;
}

Buffer SendRing::from(std::uint64_t offset) const {
    const std::size_t position = offset & (memory_.size - 1);
    return memory_.part(position, std::min(written_ - offset, memory_.size - position));
}

void Targets::open(Slot* table, const Slot& first) {
    table_ = table;
    queue_[end_++] = first;
    space_ = first.length;
}

bool Targets::take() {
    Slot& entry = table_[end_ % slots];
    const Slot slot = load(entry);
    if (!is_valid(slot) || end_ - first_ == slots) return false;
    __atomic_store_n(&entry.length, 0, __ATOMIC_RELAXED);
    queue_[end_++ % slots] = slot;
    space_ += slot.length;
    return true;
}

bool Targets::collect() {
    while (load(table_[end_ % slots]).length != 0) {
        if (!take()) return false;
    }
    return true;
}

void Targets::drop() {
    first_ = end_ = 0;
    space_ = 0;
}

void Targets::use(std::uint32_t count) {
    Slot& slot = queue_[first_ % slots];
    slot.address += count;
    slot.length -= count;
    space_ -= count;
    if (slot.length == 0) ++first_;
}

}  // namespace rs::rc
