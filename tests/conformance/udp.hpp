// UDP sockets that are on the expected path, with the kernel's own queue as proof.
#pragma once

#include "tests/support/test.hpp"

namespace rs::test {

inline Fd udp_socket(const Address& name) {
    Fd fd(must(socket(name.family(), SOCK_DGRAM, 0), "socket"));
    must(bind(fd, name.get(), name.length), "bind");
    return fd;
}

inline long send_to(int fd, const Address& to, std::string_view text, int flags = 0) {
    return result(sendto(fd, text.data(), text.size(), flags, to.get(), to.length));
}

// The next datagram, after waiting for it.
inline std::string receive(int fd, Address* from = nullptr) {
    std::string text(1 << 16, 0);
    Address source;
    await(fd, POLLIN);
    text.resize(
        must(recvfrom(fd, text.data(), text.size(), MSG_DONTWAIT, source.get(), &source.length),
             "recvfrom"));
    if (from != nullptr) *from = source;
    return text;
}

// Sends one datagram, and returns whether it arrived without passing the kernel socket.
inline bool goes_by_ud(int from, int to, const Address& name) {
    must(send_to(from, name, "probe"), "sendto");
    await(to, POLLIN);
    int queued = 0;
    unseen_call(SYS_ioctl, to, FIONREAD, word(&queued));
    expect(receive(to) == "probe", "a datagram was lost or changed");
    return queued == 0;
}

// Two sockets that reach each other at `to_a` and `to_b`.
class UdpPair {
public:
    explicit UdpPair(const std::string& host = host4()) : UdpPair(host, host) {}
    UdpPair(const std::string& bound, const std::string& host)
        : a(udp_socket(Address(bound))),
          b(udp_socket(Address(bound))),
          to_a(host, Address::local(a).port()),
          to_b(host, Address::local(b).port()) {
        promote();
    }

    void promote() const {
        const auto both = [this] {
            const bool there = goes_by_ud(a, b, to_b);
            const bool back = goes_by_ud(b, a, to_a);
            return there == lane_expected() && back == lane_expected();
        };
        expect(eventually(both), "the datagrams did not take the expected path");
    }
    void connect_both() const {
        must(connect(a, to_b.get(), to_b.length), "connect");
        must(connect(b, to_a.get(), to_a.length), "connect");
        promote();
    }

    Fd a;
    Fd b;
    Address to_a;
    Address to_b;
};

}  // namespace rs::test
