#include "config/condition.hpp"

#include <arpa/inet.h>

#include <algorithm>

#include "config/text.hpp"

namespace rs::config {
namespace {

constexpr unsigned mapped_bits = 96;

in6_addr first_bits(in6_addr address, unsigned bits) {
    for (std::uint8_t& byte : address.s6_addr) {
        const unsigned kept = std::min(bits, 8U);
        byte &= 0xff00U >> kept;
        bits -= kept;
    }
    return address;
}

// 0 if it is not one.
std::uint16_t parse_port(std::string_view word) {
    const std::uint64_t number = parse_number(word).value_or(0);
    return number <= 0xffff ? number : 0;
}

}  // namespace

std::string Condition::add_ports(std::string_view list) {
    do {
        const std::string_view word = take_until(list, ',');
        const std::size_t dash = word.find('-');
        const Range range{parse_port(word.substr(0, dash)), parse_port(word.substr(dash + 1))};
        if (range.first == 0 || range.last < range.first) {
            return "bad port " + quoted(word) +
                   " (use 1 to 65535, or a list such as 80,443,6000-6010)";
        }
        ports_.push_back(range);
    } while (!list.empty());
    return {};
}

std::string Condition::add_peers(std::string_view list) {
    do {
        const std::string_view word = take_until(list, ',');
        const std::size_t slash = word.find('/');
        std::string host(word.substr(0, slash));
        if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
        in6_addr address{};
        address.s6_addr16[5] = 0xffff;
        const bool is_v4 = inet_pton(AF_INET, host.c_str(), &address.s6_addr32[3]) == 1;
        const unsigned most = is_v4 ? 32 : 128;
        const std::uint64_t bits = slash == std::string_view::npos
                                       ? most
                                       : parse_number(word.substr(slash + 1)).value_or(most + 1);
        if (bits > most || host.find('\0') != std::string::npos ||
            (!is_v4 && inet_pton(AF_INET6, host.c_str(), &address) != 1)) {
            return "bad peer " + quoted(word) +
                   " (use addresses or networks such as 10.0.0.0/8,fd00::1, with no name or port)";
        }
        const auto all_bits = static_cast<unsigned>(128 - most + bits);
        peers_.push_back({first_bits(address, all_bits), all_bits});
    } while (!list.empty());
    return {};
}

bool Condition::holds(const Ends& ends) const {
    const auto has_port = [&](Range range) {
        return (ends.local_port >= range.first && ends.local_port <= range.last) ||
               (ends.peer_port >= range.first && ends.peer_port <= range.last);
    };
    const auto has_peer = [&](const Network& network) {
        const in6_addr start = first_bits(ends.peer, network.bits);
        // So ::/0 is all of IPv6, and none of IPv4.
        return IN6_ARE_ADDR_EQUAL(&start, &network.address) &&
               IN6_IS_ADDR_V4MAPPED(&ends.peer) == IN6_IS_ADDR_V4MAPPED(&network.address);
    };
    return (ports_.empty() || std::ranges::any_of(ports_, has_port)) &&
           (peers_.empty() || std::ranges::any_of(peers_, has_peer));
}

std::string Condition::text() const {
    std::string ports;
    for (const auto [first, last] : ports_) {
        ports += (ports.empty() ? "port=" : ",") + std::to_string(first);
        if (last != first) ports += "-" + std::to_string(last);
    }
    std::string peers;
    for (const auto& [address, bits] : peers_) {
        const bool is_v4 = IN6_IS_ADDR_V4MAPPED(&address);
        char host[INET6_ADDRSTRLEN];
        inet_ntop(is_v4 ? AF_INET : AF_INET6, &address.s6_addr32[is_v4 ? 3 : 0], host, sizeof host);
        peers += (peers.empty() ? "peer=" : ",") + std::string(host);
        if (bits != 128) peers += "/" + std::to_string(bits - (is_v4 ? mapped_bits : 0));
    }
    return ports + (ports.empty() || peers.empty() ? "" : " ") + peers;
}

}  // namespace rs::config
