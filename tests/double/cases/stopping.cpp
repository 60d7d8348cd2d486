// Whole TCP sockets on an RC lane, whose STOP and resend cross or are lost.
#include <linux/filter.h>

#include <random>

#include "tests/double/cases/tcp.hpp"

namespace rs::test_double {
namespace {

// One direction, checked. With a short period, a byte that is lost or repeated shows only in the
// count.
struct Flow {
    [[nodiscard]] char at(std::uint64_t offset) const {
        return static_cast<char>(pattern(0, offset % period));
    }
    void send(std::size_t size, int flags = 0) {
        std::string text(size, 0);
        for (std::size_t i = 0; i < size; ++i) text[i] = at(sent + i);
        const ssize_t count = shut ? 0 : from.send(text, flags | MSG_DONTWAIT);
        if (count < 0 && count != -EAGAIN) error = count;
        sent += std::max<ssize_t>(count, 0);
    }
    void receive(std::size_t size) {
        std::string text(size, 0);
        const ssize_t count = to.receive(text, MSG_DONTWAIT);
        if (count < 0 && count != -EAGAIN) error = count;
        ended = count == 0;
        for (ssize_t i = 0; i < count; ++i) wrong += text[i] != at(received++) ? 1 : 0;
    }

    Tcp& from;
    Tcp& to;
    std::uint64_t period;
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    std::uint64_t wrong = 0;
    ssize_t error = 0;
    bool shut = false;
    bool stopped = false;
    bool ended = false;
};

void take_random_steps(Rig& rig, std::mt19937_64& random, Flow (&flows)[2], bool fails) {
    for (std::uint64_t steps = random() % 80; steps != 0; --steps) {
        Flow& flow = flows[random() % 2];
        const std::size_t size = std::size_t{4} << (random() % 3 != 0 ? 2 : random() % 15);
        // Most of what ends the lane comes late.
        const std::uint64_t step = random() % (steps > 20 ? 35 : 40);
        if (step < 14) {
            // A cork pauses the lane, so that another epoch follows.
            if (step < 3) flow.send(4, MSG_MORE);
            flow.send(size);
        } else if (step < 28) {
            flow.receive(size);
        } else if (step < 32) {
            std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
        } else if (step < 35) {
            rig.pause(step == 32);
        } else if (step == 35) {
            flow.to.send_stop();
            flow.stopped = true;
        } else if (step == 36) {
            flow.from->evict(status::Reason::requested);
        } else if (step == 37) {
            flow.shut = flow.from->shutdown(flow.from.fd(), SHUT_WR) == 0 || flow.shut;
        } else if (fails) {
            rig.deafen(step == 38 ? Side::dialler : Side::acceptor);
        }
    }
    rig.pause(false);
}

// The server leaves "unread", and its STOP waits in the paused fabric.
void stop_with_unread_bytes(Rig& rig, Promoted& ends) {
    REQUIRE(ends.client.send("read, unread") == 12);
    std::string first(6, 0);
    REQUIRE(ends.server.receive(first, 0) == 6);
    rig.pause(true);
    ends.server.send_stop();
}

}  // namespace

TEST_CASE("a close is no reset for bytes that were read, and then resent", "[rc]") {
    Rig rig(Link::roce, 0);
    {
        Promoted ends;
        REQUIRE(ends.client.send("request") == 7);
        REQUIRE(ends.server.receive() == "request");

        // The server's STOP and the client's resend cross, as they can in the middle of a close.
        rig.pause(true);
        REQUIRE(ends.server.send("reply") == 5);
        ends.server.send_stop();
        ends.client->evict(status::Reason::requested);
        ends.server.close();
        rig.pause(false);

        CHECK(ends.client.receive() == "reply");
        CHECK(ends.client.receive() == "0");
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a close is a reset for unread bytes that are yet to be resent", "[rc]") {
    Rig rig(Link::roce, 0);
    {
        Promoted ends;
        stop_with_unread_bytes(rig, ends);
        ends.server.close();
        rig.pause(false);

        CHECK(ends.client.receive() == std::to_string(-ECONNRESET));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("bytes that have arrived outlast a resend that a reset cuts short", "[rc]") {
    Rig rig(Link::roce, 0);
    {
        Promoted ends;
        std::string rest(2000, 'x');
        REQUIRE(ends.client.send("read" + rest) == 2004);
        std::string first(4, 0);
        REQUIRE(ends.server.receive(first, 0) == 4);
        REQUIRE(ends.server.receive(rest, MSG_PEEK | MSG_WAITALL) == 2000);

        // Only the start of each segment gets through.
        sock_filter trim = BPF_STMT(BPF_RET | BPF_K, 200);
        const sock_fprog filter{1, &trim};
        REQUIRE(sys::set_option(ends.server.fd(), SOL_SOCKET, SO_ATTACH_FILTER, filter) == 0);
        const linger abortive{1, 0};
        ends.client->set_option(ends.client.fd(), SOL_SOCKET, SO_LINGER, &abortive,
                                sizeof abortive);
        ends.client.close();
        REQUIRE(eventually([&] { return (sys::events_now(ends.server.fd(), 0) & POLLHUP) != 0; }));
        std::this_thread::sleep_for(std::chrono::milliseconds(20));

        CHECK(ends.server.receive(rest, 0) == 2000);
        CHECK(ends.server.receive() == std::to_string(-ECONNRESET));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a repeated message arrives once, whichever way the fabric fails at a STOP", "[rc]") {
    const auto deaf =
        GENERATE(as<std::vector<Side>>{}, std::vector{Side::dialler}, std::vector{Side::acceptor},
                 std::vector{Side::dialler, Side::acceptor});
    const Link link = GENERATE(Link::roce, Link::iwarp);
    CAPTURE(deaf, link);
    Rig rig(link, 0);
    {
        Promoted ends;
        REQUIRE(ends.client.send("the same again") == 14);
        REQUIRE(ends.server.receive() == "the same again");

        for (const Side side : deaf) rig.deafen(side);
        REQUIRE(ends.client.send("the same again") == 14);
        ends.server.send_stop();
        // The client resends now if it hears the STOP, or else when the lane has failed.
        pollfd resend{ends.server.fd(), POLLIN, 0};
        poll(&resend, 1, 100);
        rig.remove_card(0);
        rig.remove_card(1);
        ends.client.close();

        CHECK(ends.server.receive() == "the same again");
        CHECK(ends.server.receive() == "0");
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a hand-over after both FINs waits to hear where the resend starts", "[rc]") {
    Rig rig(Link::roce, 0);
    {
        Promoted ends;
        stop_with_unread_bytes(rig, ends);
        for (Tcp* end : {&ends.client, &ends.server})
            REQUIRE((*end)->shutdown(end->fd(), SHUT_WR) == 0);

        const std::jthread late([&] {
            std::this_thread::sleep_for(std::chrono::milliseconds(20));
            rig.pause(false);
        });
        ends.server.go_blind();
        CHECK(ends.server.receive() == "unread");
        CHECK(ends.server.receive() == "0");
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a stream is exact through seeded stops, resends and outages", "[rc][concurrent]") {
    for (std::uint64_t seed = 0; seed < seeds(100); ++seed) {
        CAPTURE(seed);
        std::mt19937_64 random(seed);
        Rig rig(random() % 4 == 0 ? Link::iwarp : Link::roce, seed);
        {
            Promoted ends;
            const std::uint64_t period = random() % 2 == 0 ? 4 : UINT64_MAX;
            Flow flows[] = {{ends.client, ends.server, period}, {ends.server, ends.client, period}};
            const bool fails = random() % 2 == 0;
            take_random_steps(rig, random, flows, fails);
            const std::chrono::microseconds delay(random() % (1 << random() % 16));
            std::thread outage([&] {
                std::this_thread::sleep_for(delay);
                if (fails) rig.remove_card(0);
            });
            for (Flow& flow : flows) {
                if (random() % 4 != 0) continue;
                flow.to.go_blind();
                flow.stopped = true;
            }
            outage.join();

            // One end reads all, replies and closes.
            const std::size_t which = random() % 2;
            Flow& request = flows[which];
            Flow& reply = flows[1 - which];
            const auto failed = [&] { return request.error != 0 || reply.error != 0; };
            REQUIRE(eventually([&] {
                request.receive(1 << 16);
                return request.received >= request.sent || request.ended || failed();
            }));
            reply.send(16 << random() % 12);
            if (random() % 2 == 0) request.from->evict(status::Reason::requested);
            request.to.close();
            REQUIRE(eventually([&] { return reply.receive(1 << 16), reply.ended || failed(); }));
            for (const Flow& flow : flows) {
                REQUIRE(flow.wrong == 0);
                REQUIRE((failed() ? flow.received <= flow.sent : flow.received == flow.sent));
            }
            // The lane may fail between a STOP and its answer.
            if (failed()) REQUIRE((fails && (request.stopped || reply.stopped)));
        }
        REQUIRE(rig.faults() == "");
    }
}

}  // namespace rs::test_double
