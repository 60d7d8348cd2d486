// A stream whose every byte is known from its offset, so loss, repeats and reordering all show.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace rs::test {

// The stream repeats after this many bytes: a prime, so no buffer size hides a slip.
inline constexpr std::size_t pattern_period = 1'048'583;

// Up to pattern_period bytes, starting at `offset`.
std::string_view pattern(std::uint64_t offset, std::size_t count);
// The first `count` bytes.
std::string long_pattern(std::size_t count);
// Throws unless `bytes` are the ones at `offset`.
void verify(std::uint64_t offset, std::string_view bytes);

void put_pattern(int fd, std::uint64_t count, std::uint64_t offset = 0);
// Receives exactly `count` bytes, and verifies them.
void take_pattern(int fd, std::uint64_t count, std::uint64_t offset = 0);

struct Ending {
    std::uint64_t offset;  // where the stream stopped
    long result;           // 0 or -errno
};
// Receives and verifies until EOF or an error.
Ending take_pattern_to_end(int fd, std::uint64_t offset = 0);
// Sends without waiting until the socket stays full. Returns how much it took.
std::size_t fill(int fd, std::uint64_t offset = 0);

}  // namespace rs::test
