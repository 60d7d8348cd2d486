// A peer that sends any message and writes anything to our tables, between the program's calls.
// Each step is five bytes: what happens, and a word.
#include <cstdlib>

#include "tests/unit/rc/end.hpp"

namespace {

using namespace rs::rc;

// False once the connection would be reset.
bool step(test::End& end, std::uint8_t kind, std::uint32_t word) {
    Protocol& protocol = end.protocol;
    switch (kind % 12) {
        case 0:
            end.tables.data[(word >> 8) % end.tables.size] = static_cast<std::byte>(word);
            return true;
        case 1:
            end.write(std::string(word % 5000, 'x'));
            return true;
        case 2:
            end.read(word % 5000, static_cast<rs::ReadMode>((word >> 16) % 3), word >> 24);
            return true;
        case 3:
            protocol.on_reposted();
            protocol.report();
            return true;
        case 4:
            word % 2 == 0 ? protocol.shrink_window() : protocol.set_window(end.allocate(1024));
            return true;
        case 5: {
            const Slot target = protocol.find_mapping(word);
            if (target.length != 0 && !is_valid(target)) std::abort();
            return true;
        }
        case 7:
            if (!protocol.lane()) return true;
            word % 4 == 0 ? protocol.end_epoch() : protocol.grant(word);
            return true;
        case 6:
            return end.receive(word);
        default:
            return end.receive(word & 0xEF0007FF);  // more often a plausible one
    }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    if (size == 0) return 0;
    const bool lane = (data[0] & 1) != 0;
    const bool extended = lane || (data[0] & 2) != 0;
    test::End end({.iwarp = (data[0] & 4) != 0, .lane = lane, .credits = 16, .iomap_entries = 2});
    if (!end.protocol.start(extended ? test::extended_hello(lane) : test::stock_hello())) {
        std::abort();
    }
    for (std::size_t at = 1; at + 5 <= size; at += 5) {
        std::uint32_t word = 0;
        std::memcpy(&word, data + at + 1, sizeof word);
        if (!step(end, data[at], word)) break;
        if (Action action; !end.protocol.may_have_next() && end.protocol.next(action)) std::abort();
        for (Action action; end.protocol.next(action);) {
            const Buffer& source = action.source;
            const auto address = reinterpret_cast<std::uintptr_t>(source.data);
            if (source.size != 0 && !end.reach(address, source.lkey, source.size)) std::abort();
            if (action.signalled) end.protocol.on_completed(action.id);
        }
        if (end.protocol.ring().used() > end.protocol.ring().memory().size) std::abort();
    }
    return 0;
}
