// A rule's port= and peer=.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace rs::config {

// A connection, or a datagram socket and one of its peers.
struct Ends {
    std::uint16_t local_port = 0;
    std::uint16_t peer_port = 0;
    in6_addr peer{};  // IPv4 is v4-mapped
};

class Condition {
public:
    // Each takes a list, and returns what is wrong, or nothing.
    std::string add_ports(std::string_view list);
    std::string add_peers(std::string_view list);

    [[nodiscard]] bool empty() const { return ports_.empty() && peers_.empty(); }
    [[nodiscard]] bool holds(const Ends& ends) const;
    // As a rule would have it: "port=80,6000-6010 peer=10.0.0.0/8".
    [[nodiscard]] std::string text() const;

private:
    struct Range {
        std::uint16_t first;
        std::uint16_t last;
    };
    struct Network {
        in6_addr address;  // with zeros after `bits`
        unsigned bits;
    };

    std::vector<Range> ports_;
    std::vector<Network> peers_;
};

}  // namespace rs::config
