// Promotion and return at random offsets, asked for by both ends, under verified duplex traffic.
// RSTEST_ROUNDS connections are run for each way of waiting.
#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr std::uint64_t promotions_per_end = 5;

struct Ends {
    Progress end[2];
    std::atomic<bool> lane_proved;  // an end has read more than its kernel has received
};

struct Side {
    [[nodiscard]] bool switched_enough() const {
        return ends.end[0].promotions >= promotions_per_end &&
               ends.end[1].promotions >= promotions_per_end;
    }
    [[nodiscard]] bool enough() const {
        return switched_enough() && (ends.lane_proved || !lane_expected());
    }
    // Returns false when the socket is full, or has been shut down because the test is over.
    bool send_step(int flags) {
        if (enough()) {
            must(shutdown(fd, SHUT_WR), "shutdown");
            sending = false;
            return false;
        }
        const long sent = traffic.send_some(flags);
        if (sent < 0 && sent != -EAGAIN) fail("send gave " + std::to_string(sent));
        if (!switched_enough()) traffic.maybe_return();
        return sent > 0;
    }
    // Returns false when the socket is empty, or at EOF.
    bool receive_step(int flags) {
        const long got = traffic.receive_some(flags);
        if (got < 0 && got != -EAGAIN) fail("recv gave " + std::to_string(got));
        receiving = got != 0;
        if (switched_enough() && own.received > kernel_received(fd)) ends.lane_proved = true;
        return got > 0;
    }

    int fd;
    Ends& ends;
    const Progress& own;
    Traffic traffic;
    bool sending = true;
    bool receiving = true;
};

void with_threads(Side& side) {
    Background reader([&] {
        while (side.receiving) side.receive_step(0);
        return 0;
    });
    while (side.sending && !(reader.done() && !side.enough())) side.send_step(0);
    reader.get();
}

void with_poll(Side& side) {
    while (side.sending || side.receiving) {
        const int events =
            await(side.fd, (side.sending ? POLLOUT : 0) | (side.receiving ? POLLIN : 0));
        if (side.sending && (events & ~POLLIN) != 0) side.send_step(MSG_DONTWAIT);
        if (side.receiving && (events & ~POLLOUT) != 0) side.receive_step(MSG_DONTWAIT);
    }
}

// Each direction rests from its EAGAIN until its next edge, so a missed edge stops the stream.
void with_edges(Side& side) {
    const Epoll set;
    set.add(side.fd, EPOLLIN | EPOLLOUT | EPOLLET);
    bool can_send = false;
    bool can_receive = false;
    while (side.sending || side.receiving) {
        const bool idle = !can_send && !can_receive;
        const std::uint32_t events = set.wait_for(side.fd, idle ? patience_ms : 0);
        expect(events != 0 || !idle, "an edge");
        can_send =
            side.sending && (can_send || (events & EPOLLOUT) != 0) && side.send_step(MSG_DONTWAIT);
        can_receive = side.receiving && (can_receive || (events & EPOLLIN) != 0) &&
                      side.receive_step(MSG_DONTWAIT);
    }
}

void run(void (*drive)(Side&)) {
    const std::uint64_t rounds = setting("RSTEST_ROUNDS", 12);
    std::uint64_t promotions = 0;
    std::uint64_t bytes = 0;
    std::uint64_t by_kernel = 0;
    for (std::uint64_t seed = first_seed(); seed < first_seed() + rounds; ++seed) {
        INFO("RSTEST_SEED=" << seed);
        const Shared<Ends> ends;
        const auto play = [&](int fd, int index) {
            Side side{fd, *ends, ends->end[index], Traffic(fd, 2 * seed + index, ends->end[index])};
            drive(side);
        };
        const Listener listener;
        Child peer([&] { play(dial(listener.address), 1); });
        const Fd fd = listener.accept();
        play(fd, 0);
        REQUIRE(peer.wait() == 0);
        REQUIRE(ends->end[0].received == ends->end[1].sent);
        REQUIRE(ends->end[1].received == ends->end[0].sent);
        REQUIRE(ends->lane_proved == lane_expected());
        promotions += ends->end[0].promotions + ends->end[1].promotions;
        bytes += ends->end[0].received;
        by_kernel += kernel_received(fd);
    }
    std::printf("%lu promotions; one end received %lu bytes, %lu of them by the kernel\n",
                promotions, bytes, by_kernel);
}

}  // namespace

TEST_CASE("switching under blocked threads") {
    run(with_threads);
}

TEST_CASE("switching under poll") {
    run(with_poll);
}

TEST_CASE("switching under edge-triggered epoll") {
    run(with_edges);
}

}  // namespace rs::test
