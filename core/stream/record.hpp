// The resume record: the one thing that the library ever writes into a TCP stream. It goes ahead of
// a resend whose start the receiver could not otherwise know.
#pragma once

#include <boost/endian/arithmetic.hpp>
#include <cstdint>

namespace rs::stream {

struct Record {
    boost::endian::big_uint64_t token;   // random, so that no program's bytes pass for a record
    boost::endian::big_uint64_t offset;  // in the lane, of the resend's first byte
    std::uint8_t lane_failed;            // if set, the other direction should return as well
};
static_assert(sizeof(Record) == 17);

}  // namespace rs::stream
