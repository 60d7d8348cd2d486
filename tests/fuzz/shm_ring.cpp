// A peer that writes anything into the shared header, between our reads and writes.
#include <cstdlib>

#include "core/shm/ring.hpp"

using namespace rs;
using namespace rs::shm;

namespace {

bool inside(std::span<const std::byte> bytes, const std::byte* ring, std::size_t size) {
    return bytes.data() >= ring && bytes.data() + bytes.size() <= ring + size;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* input, std::size_t size) {
    // On the heap, so that AddressSanitizer guards their ends.
    static auto* const main_ring = new std::byte[main_size]();
    static auto* const spill_ring = new std::byte[spill_size]();
    static std::byte buffer[2 * piece_size];
    Pipe pipe{};
    Writer writer(pipe, {main_ring, spill_ring});
    Reader reader(pipe, {main_ring, spill_ring});
    std::atomic<std::uint64_t>* const fields[] = {
        &pipe.written,     &pipe.base,       &pipe.spill_from, &pipe.consumed,
        &pipe.room_wanted, &pipe.tcp_offset, &pipe.skew,       &pipe.resent_from};

    for (; size >= 4; input += 4, size -= 4) {
        const std::size_t amount = input[2] | input[3] << 8;
        const iovec vector{buffer, amount};
        Cursor data(&vector, amount);
        Alarms rung = 0;
        switch (input[0] % 6) {
            case 0:
                fields[input[0] / 6 % std::size(fields)]->fetch_add(std::uint64_t{amount}
                                                                    << input[1] % 64);
                break;
            case 1:
                if (amount != 0) writer.write(data, false, rung);
                break;
            case 2:
                reader.poll();
                reader.consume(data, false, rung);
                break;
            case 3:
                reader.peek(data, input[1]);
                break;
            case 4:
                if (input[1] % 4 == 0) reader.recover(amount);
                if (input[1] % 4 == 1) writer.close();
                reader.reload();
                break;
            default:
                const SharedLane::Claim claim = writer.claim(input[1]);
                writer.resent(claim, std::min(claim.from + amount, writer.written()));
                for (std::uint64_t offset = claim.from; offset < writer.written();) {
                    const std::span<const std::byte> bytes = writer.retained(offset);
                    if (bytes.empty() || !(inside(bytes, main_ring, main_size) ||
                                           inside(bytes, spill_ring, spill_size))) {
                        std::abort();
                    }
                    offset += bytes.size();
                }
        }
        if (reader.readable() > spill_size || writer.backlog() > spill_size) std::abort();
    }
    return 0;
}
