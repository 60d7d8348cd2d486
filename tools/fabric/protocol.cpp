#include "tools/fabric/protocol.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

namespace rs::fabric {

EndState state_of(const Connection& connection) {
    const rspreload_info info = connection.info();
    EndState state{};
    std::ranges::copy(info.send_path, state.send_path);
    std::ranges::copy(info.receive_path, state.receive_path);
    std::ranges::copy(info.reason, state.reason);
    std::ranges::copy(info.explanation, state.explanation);
    state.lane_bytes_received = info.lane_bytes_received;
    return state;
}

void greet(const Connection& connection) {
    constexpr auto greeting = std::to_array("rsocket-fabric 1\n");
    set_deadline(15);
    try {
        connection.put(greeting);
        if (connection.get<std::array<char, greeting.size()>>() == greeting) return;
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): silence says the same.
    }
    throw Failure{"the other end is not this version of rsocket-fabric",
                  "Install the same release on both hosts, or choose another port with --port."};
}

std::vector<std::byte> pattern(std::size_t size, bool from_client) {
    std::mt19937_64 random(size * 2 + (from_client ? 1 : 0));
    std::vector<std::byte> bytes(size);
    for (std::size_t at = 0; at < size; at += sizeof(std::uint64_t)) {
        const boost::endian::little_uint64_t word = random();
        std::memcpy(&bytes[at], &word, std::min(sizeof word, size - at));
    }
    return bytes;
}

}  // namespace rs::fabric
