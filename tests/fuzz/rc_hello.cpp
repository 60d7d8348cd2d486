// Hellos: one that is accepted can be written again, and gives the protocol something to work with.
#include <cstdlib>

#include "tests/unit/rc/end.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    using namespace rs::rc;
    for (const bool prefix : {false, true}) {
        const std::optional<Hello> hello =
            decode_hello(std::as_bytes(std::span(data, size)), prefix);
        if (!hello) continue;
        const HelloBytes once = encode(*hello, prefix);
        const std::optional<Hello> again = decode_hello({once.bytes.data(), once.length}, prefix);
        if (!again || encode(*again, prefix).bytes != once.bytes) std::abort();

        test::End end({.iwarp = prefix, .lane = hello->lane.has_value()});
        if (!end.protocol.start(*hello)) continue;
        if (end.write("some bytes") == 0) std::abort();
        for (const Action& action : end.actions()) {
            if (action.address + action.source.size < action.address) std::abort();
        }
    }
    return 0;
}
