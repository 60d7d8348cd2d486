// Things underneath a TCP socket that change its counters, its room or its packets.
#include <net/if.h>

#include <fstream>

#include "tests/support/test.hpp"

namespace rs::test {

TEST_CASE("a peer's death is noticed although its last packet is lost", "[underneath][one-host]") {
    enter_private_network();
    const auto set_loopback = [control = UnixPair()](short flags) {
        ifreq request{.ifr_ifrn = {"lo"}, .ifr_ifru = {.ifru_flags = flags}};
        must(ioctl(control.a, SIOCSIFFLAGS, &request), "SIOCSIFFLAGS");
    };
    Remote remote = idle_peer("last");
    set_option(remote.fd, IPPROTO_TCP, TCP_KEEPIDLE, 77);
    REQUIRE(take(remote.fd, 4) == "last");
    // Until no acknowledgement is owed.
    sleep_ms(300);
    set_loopback(0);
    remote.child.kill();
    // The longer one outlasts the first try.
    sleep_ms(GENERATE(100, 1500));
    set_loopback(IFF_UP);
    REQUIRE(take_to_end(remote.fd).empty());
    REQUIRE(eventually([&] {
        return option(remote.fd, IPPROTO_TCP, TCP_KEEPIDLE) == 77 &&
               option(remote.fd, SOL_SOCKET, SO_KEEPALIVE) == 0;
    }));
}

TEST_CASE("the host's tcp_notsent_lowat bounds what a socket takes", "[underneath][one-host]") {
    enter_private_network();
    std::ofstream("/proc/sys/net/ipv4/tcp_notsent_lowat") << 16384;
    const Pair p(Start::leaves_lane);
    set_option(p.b, SOL_SOCKET, SO_RCVBUF, 65536);
    const std::size_t held = fill(p.a);
    REQUIRE(held <= 512 << 10);
    take_pattern(p.b, held);
}

TEST_CASE("segments that this host dropped do not shift the lane's start",
          "[underneath][one-host]") {
    restart_with({"RS_PROMOTE_AFTER"});
    enter_private_network();
    if (system("ip link set lo mtu 1500 && tc qdisc replace dev lo root tbf rate 20mbit burst 3000 "
               "limit 6000") != 0)
        skip("this kernel has no token bucket filter");
    const Pair p(Start::unpromoted);
    for (const int fd : {+p.a, +p.b}) fcntl(fd, F_SETFD, FD_CLOEXEC);
    Background writer([&] {
        put_pattern(p.a, 200'000);
        return 0;
    });
    take_pattern(p.b, 200'000);
    REQUIRE(writer.get() == 0);
    REQUIRE(system("tc qdisc del dev lo root") == 0);
    for (int i = 0; i < 300; ++i) REQUIRE(talks(p.a, p.b));
    promote(p.a, p.b);
}

TEST_CASE("a socket that has become MPTCP stays on the kernel", "[underneath][one-host]") {
    const auto multipath = [] {
        Fd fd = tcp_socket();
        const Fd other(
            static_cast<int>(unseen_call(SYS_socket, AF_INET, SOCK_STREAM, IPPROTO_MPTCP)));
        if (other < 0) skip("this kernel has no MPTCP");
        unseen_call(SYS_dup3, other, fd, 0);
        return fd;
    };
    const Fd listener = multipath();
    const Address any(host4());
    REQUIRE((bind(listener, any.get(), any.length) == 0 && listen(listener, 1) == 0));
    const Address address = Address::local(listener);
    const Fd a = multipath();
    REQUIRE(connect(a, address.get(), address.length) == 0);
    const Fd b(accept(listener, nullptr, nullptr));
    for (int i = 0; i < 50; ++i) REQUIRE(talks(a, b));
    if (lane_expected())
        REQUIRE((info(a).reason == "uncounted_bytes" && info(b).reason == "uncounted_bytes"));
}

TEST_CASE("bytes that TCP has not counted keep a connection on it",
          "[underneath][one-host][library]") {
    skip_unless_lane();
    restart_with({"RS_PROMOTE_AFTER=100"});
    const Pair p(Start::unpromoted);
    // As a BPF redirect would, these take another way, which here is another socket.
    const Fd real(static_cast<int>(unseen_call(SYS_dup, p.a)));
    const UnixPair bypass;
    unseen_call(SYS_dup3, bypass.a, p.a, 0);
    put(p.a, "uncounted");
    unseen_call(SYS_dup3, real, p.a, 0);
    REQUIRE(eventually([&] { return talks(p.a, p.b) && info(p.a).reason == "uncounted_bytes"; }));
    REQUIRE(info(p.a).lane_sent + info(p.b).lane_sent == 0);
}

TEST_CASE("sockets that are bound to a device are promoted", "[underneath][one-host]") {
    skip_unless_root();
    const std::string host = GENERATE(host4(), host6(), "::ffff:" + host4());
    const Listener listener(host);
    const Fd a = tcp_socket(listener.address.family());
    for (const int fd : {+listener.fd, +a})
        REQUIRE(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", 3) == 0);
    REQUIRE(connect(a, listener.address.get(), listener.address.length) == 0);
    promote(a, listener.accept());
}

}  // namespace rs::test
