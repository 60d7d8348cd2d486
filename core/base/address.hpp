#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>

namespace rs::base {

// An IPv4 or IPv6 address with its port. A v4-mapped address is held as IPv4.
class Address {
public:
    Address() = default;
    // Empty unless it is a whole AF_INET or AF_INET6 address.
    Address(const sockaddr* address, socklen_t length);

    static Address local_of(int fd);
    static Address peer_of(int fd);

    explicit operator bool() const { return family() != AF_UNSPEC; }
    [[nodiscard]] int family() const { return storage_.v6.sin6_family; }
    [[nodiscard]] const sockaddr* get() const { return &storage_.any; }
    [[nodiscard]] socklen_t length() const;
    [[nodiscard]] std::uint16_t port() const { return ntohs(storage_.v6.sin6_port); }
    [[nodiscard]] Address with_port(std::uint16_t port) const;
    // The address as IPv6; IPv4 comes out v4-mapped.
    [[nodiscard]] in6_addr as_v6() const;
    [[nodiscard]] bool is_loopback() const;
    [[nodiscard]] bool is_any() const;
    [[nodiscard]] bool is_multicast() const;
    [[nodiscard]] bool same_host(const Address& other) const;
    bool operator==(const Address& other) const {
        return same_host(other) && port() == other.port();
    }

    // Writes it as a socket of `socket_family` reports it, truncating as getsockname does.
    void copy_out(int socket_family, sockaddr* out, socklen_t* length) const;
    // "10.0.0.1:80" or "[::1]:80".
    [[nodiscard]] std::array<char, 56> text() const;

private:
    union {
        sockaddr_in6 v6;
        sockaddr_in v4;
        sockaddr any;
    } storage_{};
};

}  // namespace rs::base
