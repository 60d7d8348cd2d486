#include "tools/stat/network.hpp"

#include <arpa/inet.h>
#include <netinet/tcp.h>

#include "config/text.hpp"
#include "tools/common/system.hpp"

namespace rs::tools {
namespace {

struct Table {
    const char* file;
    int domain;
    int type;
};

// Unlike sock_diag, these need no privilege in another namespace, and no module for UDP.
constexpr Table tables[] = {
    {"/net/tcp", AF_INET, SOCK_STREAM},
    {"/net/tcp6", AF_INET6, SOCK_STREAM},
    {"/net/udp", AF_INET, SOCK_DGRAM},
    {"/net/udp6", AF_INET6, SOCK_DGRAM},
};

// From "0100007F:0050": the address as 32-bit words in memory order, then the port.
std::pair<in6_addr, std::uint16_t> parse_address(std::string_view field) {
    const std::string_view words = config::take_until(field, ':');
    in6_addr host{};
    if (words.size() == 32) {
        for (std::size_t i = 0; i < 4; ++i) host.s6_addr32[i] = from_hex(words.substr(8 * i, 8));
    } else {
        host.s6_addr32[2] = htonl(0xffff);
        host.s6_addr32[3] = from_hex(words);
    }
    return {host, from_hex(field)};
}

void add_line(const Table& table, std::string_view line, Network& network) {
    enum { local = 1, peer = 2, state = 3, inode = 9 };
    std::string_view fields[inode + 1];
    for (std::string_view& field : fields) field = config::take_word(line);
    const std::uint64_t number = config::parse_number(fields[inode]).value_or(0);
    if (number == 0) return;
    const auto [local_host, local_port] = parse_address(fields[local]);
    const auto [peer_host, peer_port] = parse_address(fields[peer]);
    network[number] = {table.domain,
                       table.type,
                       from_hex(fields[state]) == TCP_LISTEN,
                       address_text(local_host, local_port),
                       peer_port == 0 ? "" : address_text(peer_host, peer_port),
                       {local_port, peer_port, peer_host},
                       std::nullopt};
}

}  // namespace

Network read_network(const std::string& directory) {
    Network network;
    for (const Table& table : tables) {
        const std::string text = read_all(directory + table.file);
        for (std::string_view rest = text; !rest.empty();) {
            add_line(table, config::take_until(rest, '\n'), network);
        }
    }
    if (const auto counts = tcp_bytes(directory)) {
        for (const auto& [inode, bytes] : *counts) {
            const auto found = network.find(inode);
            if (found != network.end()) found->second.bytes = bytes;
        }
    }
    return network;
}

std::string address_text(const in6_addr& host, unsigned port) {
    char text[INET6_ADDRSTRLEN];
    const std::string suffix = ":" + std::to_string(port);
    if (IN6_IS_ADDR_V4MAPPED(&host)) {
        return inet_ntop(AF_INET, &host.s6_addr32[3], text, sizeof text) + suffix;
    }
    return std::string("[") + inet_ntop(AF_INET6, &host, text, sizeof text) + "]" + suffix;
}

}  // namespace rs::tools
