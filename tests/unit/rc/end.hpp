// One end of the RC protocol on plain memory, for tests and fuzzers.
#pragma once

#include <cstring>
#include <list>
#include <string>
#include <vector>

#include "core/rc/protocol.hpp"

namespace rs::rc::test {

struct Shape {
    bool iwarp = false;
    bool soft_device = false;
    bool lane = false;
    std::uint16_t credits = 384;
    std::uint32_t iomap_entries = 0;
    std::size_t window = 4096;
    std::size_t ring = 4096;
};

inline constexpr LaneName lane_name{80, 0x11223344, 0x0102030405060708};
inline constexpr std::uint32_t send_queue = 16;

// What rdma-core would send, with made-up addresses.
inline Hello stock_hello() {
    Hello hello;
    hello.credits = 384;
    hello.table = {0x1000, 7, 2};
    hello.buffer = {0x100000, 9, 65536};
    return hello;
}

inline Hello extended_hello(bool lane) {
    Hello hello = stock_hello();
    hello.extension = extension_version;
    hello.table.length = Targets::slots;
    if (lane) hello.lane = lane_name;
    return hello;
}

class End {
public:
    explicit End(const Shape& shape = {}) {
        Protocol::Setup setup;
        setup.iwarp = shape.iwarp;
        setup.soft_device = shape.soft_device;
        if (shape.lane) setup.lane = lane_name;
        setup.send_queue = send_queue;
        setup.credits = shape.credits;
        setup.iomap_entries = shape.iomap_entries;
        setup.tables = tables = allocate(Protocol::table_bytes(shape.iomap_entries));
        setup.ring = allocate(shape.ring);
        setup.small_window = allocate(512);
        setup.window = window = allocate(shape.window);
        hello = protocol.open(setup);
    }

    Buffer allocate(std::size_t size) {
        std::vector<std::byte>& memory = memories_.emplace_back(size);
        const auto key = static_cast<std::uint32_t>(memories_.size());
        return {memory.data(), size, key, key};
    }

    // Where a write would land, or null if the key does not reach that far.
    std::byte* reach(std::uint64_t address, std::uint32_t key, std::size_t size) {
        if (key == 0 || key > memories_.size()) return nullptr;
        std::vector<std::byte>& memory = *std::next(memories_.begin(), key - 1);
        const std::uint64_t offset = address - reinterpret_cast<std::uintptr_t>(memory.data());
        if (offset > memory.size() || size > memory.size() - offset) return nullptr;
        return memory.data() + offset;
    }

    std::vector<Action> actions() {
        std::vector<Action> all;
        for (Action action; protocol.may_have_next() && protocol.next(action);)
            all.push_back(action);
        return all;
    }

    // The messages that are due, with every send completed at once.
    std::vector<std::uint32_t> messages() {
        std::vector<std::uint32_t> words;
        for (Action action; protocol.may_have_next() && protocol.next(action);) {
            if (action.message) words.push_back(action.message->word());
            if (action.signalled) protocol.on_completed(action.id);
        }
        return words;
    }

    bool receive(std::uint32_t word) { return protocol.on_message(Message(word)); }

    void set_slot(unsigned index, const Slot& slot) const {
        std::memcpy(tables.data + index * sizeof slot, &slot, sizeof slot);
    }

    std::size_t write(std::string bytes) {
        const iovec vector{bytes.data(), bytes.size()};
        Cursor cursor(&vector, bytes.size());
        return protocol.write(cursor);
    }

    std::string read(std::size_t size, ReadMode mode = ReadMode::consume, std::size_t skip = 0) {
        std::string bytes(size, '\0');
        const iovec vector{bytes.data(), size};
        Cursor cursor(&vector, size);
        bytes.resize(protocol.inbound().read(cursor, mode, skip));
        return bytes;
    }

    Protocol protocol;
    Hello hello;
    Buffer tables;
    Buffer window;

private:
    std::list<std::vector<std::byte>> memories_;
};

}  // namespace rs::rc::test
