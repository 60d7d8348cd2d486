// What TCP holds back: corks, MSG_MORE and Nagle's algorithm.
#include <linux/sockios.h>

#include "tests/support/test.hpp"

namespace rs::test {

TEST_CASE("TCP_CORK and MSG_MORE hold a short write back", "[options][one-host]") {
    const Pair p;
    // TCP lets go after 200 ms, so a slow run may see the bytes.
    const auto holds = [&](int flags) {
        // An acknowledgement would push them out.
        expect(eventually([&] { return ioctl_value(p.a, SIOCOUTQ) == 0; }), "an empty queue");
        const std::int64_t start = now_ms();
        expect(send(p.a, "ab", 2, flags) == 2, "a send");
        return quiet(p.b) || now_ms() - start >= 190;
    };
    set_option(p.a, IPPROTO_TCP, TCP_CORK, 1);
    REQUIRE(holds(0));
    set_option(p.a, IPPROTO_TCP, TCP_CORK, 0);
    REQUIRE(take(p.b, 2) == "ab");
    promote(p.a, p.b);
    REQUIRE(holds(MSG_MORE));
    put(p.a, "c");
    REQUIRE(take(p.b, 3) == "abc");
    promote(p.a, p.b);
}

TEST_CASE("a socket that sends its bulk with MSG_MORE keeps to the lane", "[options][one-host]") {
    const Pair p;
    const std::string piece = long_pattern(16384);
    std::uint64_t before = 0;
    for (int reply = 0; reply < 30; ++reply) {
        if (reply == 20) before = kernel_received(p.b);
        REQUIRE(send(p.a, piece.data(), piece.size(), MSG_MORE) == std::ssize(piece));
        sleep_ms(2);  // a busy event loop
        put(p.a, "end");
        REQUIRE(take(p.b, piece.size() + 3) == piece + "end");
    }
    REQUIRE((kernel_received(p.b) - before < 5 * piece.size()) == lane_expected());
}

TEST_CASE("a socket that corks each header to its body keeps to the lane", "[options][one-host]") {
    const Pair p;
    REQUIRE(eventually([&] {
        const std::uint64_t before = kernel_received(p.b);
        for (int i = 0; i < 20; ++i) {
            set_option(p.a, IPPROTO_TCP, TCP_CORK, 1);
            put(p.a, "head");
            put(p.a, "body");
            set_option(p.a, IPPROTO_TCP, TCP_CORK, 0);
            expect(take(p.b, 8) == "headbody", "the message");
        }
        return kernel_received(p.b) - before == (lane_expected() ? 0 : 160);
    }));
}

TEST_CASE("Nagle's algorithm holds back no request that follows an answer", "[options][one-host]") {
    const Pair p(Start::leaves_lane);
    for (const int fd : {int{p.a}, int{p.b}}) set_option(fd, IPPROTO_TCP, TCP_NODELAY, 0);
    const auto exchange = [&](bool corks) {
        if (corks) set_option(p.a, IPPROTO_TCP, TCP_CORK, 1);
        put(p.a, "request");
        if (corks) set_option(p.a, IPPROTO_TCP, TCP_CORK, 0);
        REQUIRE(ioctl_value(p.a, SIOCOUTQNSD) == 0);
        REQUIRE(take(p.b, 7) == "request");
        put(p.b, "answer");
        REQUIRE(take(p.a, 6) == "answer");
    };
    SECTION("corked, so that it goes by TCP and the answer by lane") {
        const std::uint64_t requests = kernel_received(p.b);
        const std::uint64_t answers = kernel_received(p.a);
        // As after a few exchanges by TCP.
        for (int round = 0; round < 8; ++round) {
            set_option(p.b, IPPROTO_TCP, TCP_QUICKACK, 0);
            exchange(true);
        }
        REQUIRE(kernel_received(p.b) - requests == 8 * 7);
        REQUIRE((kernel_received(p.a) - answers < 8 * 6) == lane_expected());
    }
    SECTION("after a return") {
        for (int round = 0; round < 20; ++round) {
            set_option(p.b, IPPROTO_TCP, TCP_QUICKACK, 0);
            exchange(true);
            request_return(p.b);
            for (const int fd : {int{p.a}, int{p.b}})
                REQUIRE(eventually([&] { return info(fd).send_path == "kernel"; }));
            exchange(false);
            promote(p.a, p.b);
        }
    }
}

}  // namespace rs::test
