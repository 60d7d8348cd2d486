#include "tests/support/pattern.hpp"

#include <algorithm>
#include <cstring>

#include "tests/support/lane.hpp"

namespace rs::test {
namespace {

constexpr std::size_t piece_size = 65536;

std::string two_periods() {
    std::string bytes(pattern_period + sizeof(std::uint64_t), '\0');
    Random random(1);
    for (std::size_t at = 0; at < pattern_period; at += sizeof(std::uint64_t)) {
        const std::uint64_t value = random.next();
        std::memcpy(&bytes[at], &value, sizeof value);
    }
    bytes.resize(pattern_period);
    return bytes + bytes;
}

}  // namespace

std::string_view pattern(std::uint64_t offset, std::size_t count) {
    static const std::string& bytes = *new std::string(two_periods());  // threads outlive main
    return {&bytes[offset % pattern_period], std::min(count, pattern_period)};
}

std::string long_pattern(std::size_t count) {
    std::string bytes;
    bytes.reserve(count);
    while (bytes.size() < count) bytes += pattern(bytes.size(), count - bytes.size());
    return bytes;
}

void verify(std::uint64_t offset, std::string_view bytes) {
    while (!bytes.empty()) {
        const std::string_view right = pattern(offset, bytes.size());
        if (!bytes.starts_with(right)) {
            const auto same = std::mismatch(right.begin(), right.end(), bytes.begin()).first;
            fail("wrong byte at offset " + std::to_string(offset + (same - right.begin())));
        }
        bytes.remove_prefix(right.size());
        offset += right.size();
    }
}

void put_pattern(int fd, std::uint64_t count, std::uint64_t offset) {
    for (std::uint64_t done = 0; done < count; done += piece_size) {
        put(fd, pattern(offset + done, std::min<std::uint64_t>(piece_size, count - done)));
    }
}

void take_pattern(int fd, std::uint64_t count, std::uint64_t offset) {
    for (std::uint64_t done = 0; done < count; done += piece_size) {
        verify(offset + done, take(fd, std::min<std::uint64_t>(piece_size, count - done)));
    }
}

Ending take_pattern_to_end(int fd, std::uint64_t offset) {
    std::string piece(piece_size, '\0');
    for (;;) {
        const long got = result(recv(fd, piece.data(), piece.size(), 0));
        if (got == -EINTR) continue;
        if (got <= 0) return {offset, got};
        verify(offset, {piece.data(), static_cast<std::size_t>(got)});
        offset += got;
    }
}

std::size_t fill(int fd, std::uint64_t offset) {
    std::size_t total = 0;
    // Bytes in flight make room as they land, so one EAGAIN proves little. A lane makes room when
    // it pauses, and in the lab's kernel so may the first window probe, 200 ms on.
    const int enough = expected_path() == "kernel" || expected_path() == "shm" ? 3 : 7;
    const std::int64_t deadline = now_ms() + patience_ms;
    for (int refusals = 0; refusals < enough;) {
        const std::string_view piece = pattern(offset + total, piece_size);
        const ssize_t sent = send(fd, piece.data(), piece.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
        if (result(sent) != -EAGAIN) {
            total += must(sent, "send");
            refusals = 0;
            continue;
        }
        expect(now_ms() < deadline, "the socket to stay full");
        if (info(fd).send_path == "kernel") ++refusals;
        if (refusals < enough) sleep_ms(glance_ms);
    }
    return total;
}

}  // namespace rs::test
