// What the two ends say to each other. The client opens a plain connection, and then one that the
// library may promote. It announces each job on the first, and the job runs on either.
#pragma once

#include <boost/endian/arithmetic.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "tools/fabric/connection.hpp"

namespace rs::fabric {

using Number = boost::endian::big_uint32_t;

// How long one job, or the wait for the next, may take.
constexpr unsigned seconds_for_a_job = 120;
constexpr std::size_t largest_message = 8 << 20;

enum class Job : std::uint8_t {
    // `count` messages of `size` bytes, each sent back.
    echo,
    // `count` messages to the server, which answers the last with a byte; or from it.
    upload,
    download,
    // A pattern of `size` bytes from the client, one from the server, and the server's verdict.
    verify,
    // The server's EndState.
    state,
    // The report, of `size` bytes, with the exit status in `count`.
    finish,
};

struct Request {
    Job job;
    std::uint8_t preloaded;
    Number size;
    Number count;
};

// What the library says of one end of the second connection. The text may lack its terminator.
struct EndState {
    char send_path[8];
    char receive_path[8];
    char reason[32];
    char explanation[160];
    boost::endian::big_uint64_t lane_bytes_received;
};

EndState state_of(const Connection& connection);

template <std::size_t size>
std::string text_of(const char (&field)[size]) {
    const std::string_view text(field, size);
    return std::string(text.substr(0, text.find('\0')));
}

// Each end calls it first. It throws unless the other is the same version of this program.
void greet(const Connection& connection);

// Bytes that depend on their place, on the size and on who sends them.
std::vector<std::byte> pattern(std::size_t size, bool from_client);

}  // namespace rs::fabric
