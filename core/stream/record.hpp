// The resume record: the one thing that the library ever writes into a TCP stream.
//
// When a lane that is not exact ends, its sender knows only an offset that the receiver has passed.
// It sends the lane's bytes again from there, after this record, and the receiver drops those that
// it has had. If that offset is 0 there is no record, because the receiver may never have heard of
// the lane's start. A receiver that has consumed nothing therefore expects none. Any other knows
// the lane's first byte, and the record begins with that byte inverted, so one byte tells it which
// case it is in.
#pragma once

#include <endian.h>

#include <cstddef>
#include <cstdint>

namespace rs::stream {

struct [[gnu::packed]] Record {
    std::byte marker;
    std::uint8_t lane_failed;  // if set, the other direction should return as well
    std::uint64_t token;       // big-endian
    std::uint64_t offset;      // big-endian

    static Record make(std::byte first_byte, bool failed, std::uint64_t lane_token,
                       std::uint64_t from) {
        return {~first_byte, static_cast<std::uint8_t>(failed), htobe64(lane_token), htobe64(from)};
    }
};
static_assert(sizeof(Record) == 18);

}  // namespace rs::stream
