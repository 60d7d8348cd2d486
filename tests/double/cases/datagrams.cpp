// Datagram sockets on the double.
#include <set>

#include "core/datagram/peer_table.hpp"
#include "tests/double/cases/udp.hpp"

namespace rs::test_double {

using namespace std::chrono_literals;
using Verdict = ud::LeaseReply::Verdict;

TEST_CASE("datagrams arrive whole under every schedule", "[ud][concurrent]") {
    const config::Policy* policy = GENERATE(&automatic, &native);
    const Link link = GENERATE(Link::roce, Link::infiniband);
    for (std::uint64_t seed = 0; seed < seeds(6); ++seed) {
        CAPTURE(policy->handshake, link, seed);
        Rig rig(link, 4 * seed);
        {
            Udp a(*policy, host_a);
            Udp b(*policy, host_b);
            REQUIRE(promote(a, b));
            // Under `native`, one size in ten is above the MTU.
            const std::size_t largest = policy == &native ? 1120 : 1000;
            std::uint64_t key = 0;
            // A reader that is held up gets its datagrams by UDP for a while.
            REQUIRE(eventually([&] {
                std::multiset<std::string> sent;
                std::multiset<std::string> at_a;
                std::multiset<std::string> at_b;
                for (std::uint64_t n = 1 + key % 11; n != 0; --n, ++key) {
                    const std::string text = payload(key, 1 + (key * 577 + seed) % largest);
                    a.send(b.name(), text);
                    b.send(a.name(), text);
                    sent.insert(text);
                }
                while (at_a.size() < sent.size()) at_a.insert(a.receive());
                while (at_b.size() < sent.size()) at_b.insert(b.receive());
                REQUIRE((at_a == sent && at_b == sent));
                return rig.counts().datagrams > 1400;
            }));
        }
        CHECK((rig.counts().lid_routed_handles != 0) == (link == Link::infiniband));
        REQUIRE(rig.faults() == "");
    }
}

TEST_CASE("datagrams go on by UDP whichever verbs call fails", "[ud]") {
    const config::Policy* policy = GENERATE(&automatic, &native);
    for (std::uint64_t nth = 1;; ++nth) {
        Rig rig(Link::roce, 4 * nth);
        rig.fail_call(nth);
        {
            Udp a(*policy, host_a);
            Udp b(*policy, host_b);
            REQUIRE(talk_until(a, b, [&] {
                return !rig.failed_call().empty() ||
                       (a.info().lane_bytes_received != 0 && b.info().lane_bytes_received != 0);
            }));
            int rounds = 0;
            REQUIRE(talk_until(a, b, [&] { return ++rounds == 10; }));
        }
        CAPTURE(policy->handshake, nth, rig.failed_call());
        REQUIRE(rig.faults() == "");
        if (!rig.failed_call().empty()) continue;
        CHECK(nth > 30);
        break;
    }
}

TEST_CASE("datagrams stay on UDP, and say why, where UD cannot be had", "[ud]") {
    const config::Policy* policy = GENERATE(&automatic, &native);
    const bool iwarp = GENERATE(true, false);
    Rig rig(iwarp ? Link::iwarp : Link::roce, 0);
    if (!iwarp) rig.limit_pinned_memory(16 << 10);
    {
        Udp a(*policy, host_a);
        Udp b(*policy, host_b);
        CHECK(
            talk_until(a, b, [&] { return a.reason() == (iwarp ? "no_ud" : "no_pinned_memory"); }));
    }
    CHECK(rig.counts().datagrams == 0);
    CHECK(rig.faults() == "");
}

TEST_CASE("a card with shallow queues drops no burst that UDP holds", "[ud]") {
    const config::Policy* policy = GENERATE(&automatic, &native);
    Rig rig({.max_queue_depth = 64});
    {
        Udp a(*policy, host_a);
        Udp b(*policy, host_b);
        CHECK(talk_until(
            a, b, [&] { return a.reason() == "no_ud" || b.info().lane_bytes_received != 0; }));
        CHECK(a.reason() == "no_ud");
        for (const int number : send_numbers(a, b, 120))
            REQUIRE(b.receive(MSG_DONTWAIT) == std::to_string(number));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a removed card's datagrams stay readable, and UD returns with a new card", "[ud]") {
    const config::Policy* policy = GENERATE(&automatic, &native);
    Rig rig(Link::infiniband, 0);
    {
        Udp a(*policy, host_a);
        Udp b(*policy, host_b);
        // A native socket reports its paths a tick late.
        const auto both_send_by = [&](const std::string& path) {
            return a.info().send_path == path && b.info().send_path == path;
        };
        REQUIRE(talk_until(a, b, [&] { return both_send_by("ud"); }));
        a.send(b.name(), "kept");
        REQUIRE(b.receive(MSG_PEEK) == "kept");
        rig.remove_card(1);
        CHECK(b.receive() == "kept");
        REQUIRE(eventually([&] { return both_send_by("kernel"); }));
        REQUIRE(passes(a, b));
        REQUIRE(passes(b, a));
        rig.add_card({.link = Link::infiniband, .addresses = {host_b}});
        CHECK(promote(a, b));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("no lease is granted while a thread sleeps in the kernel, and one is soon after",
          "[ud]") {
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        REQUIRE(b->enter_kernel(Direction::receive));
        // A pause that doubled each time would allow ten questions, and outlast b's preparations.
        REQUIRE(eventually([&] { return !passes(a, b) || rig.counts().route_queries >= 15; }));
        CHECK(b.info().lane_bytes_received == 0);
        b->leave_kernel(Direction::receive);
        CHECK(promote(a, b));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a reader that never asks for the source gets UD after a pause", "[ud]") {
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        const auto pass = [&] {
            return a.send(b.name(), "ping") == 4 && b.receive_without_source() == 4;
        };
        REQUIRE(pass());
        // The pause lasts until b has given up waiting for a source.
        REQUIRE(b->managed());
        REQUIRE(eventually([&] { return !b->managed(); }));
        REQUIRE(eventually([&] { return !pass() || b.info().lane_bytes_received != 0; }));
        CHECK(b.info().lane_bytes_received != 0);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a busy socket is not taken for idle because the service thread was held up", "[ud]") {
    struct Obstacle final : base::RefCounted {
        std::promise<void> lifted;
        reactor::Task task{*this, [this] { lifted.get_future().wait(); }};
    };
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        const base::Ref<Obstacle> obstacle = base::make_ref<Obstacle>();
        REQUIRE(obstacle->task.post() == 0);
        const base::Time end = base::now() + datagram::idle_time + 100ms;
        CHECK(talk_until(a, b, [&] { return base::now() > end; }));
        obstacle->lifted.set_value();
        CHECK(eventually([&] { return rig.counts().route_queries != 0; }));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a full send queue blocks the sender, and close sends what is left", "[ud][concurrent]") {
    Rig rig(Link::roce, 0);
    {
        Udp b(automatic, host_b);
        {
            Udp a(automatic, host_a);
            REQUIRE(promote(a, b));
            rig.pause(true);
            const std::jthread card([&rig] {
                std::this_thread::sleep_for(50ms);
                rig.pause(false);
            });
            for (int i = 0; i < 200; ++i) REQUIRE(a.send(b.name(), std::to_string(i)) > 0);
        }
        std::set<std::string> received;
        for (int i = 0; i < 200; ++i) received.insert(b.receive());
        CHECK((received.size() == 200 && !received.contains("")));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a lease needs the right version, a source just heard, and its ticket", "[ud]") {
    Rig rig(Link::roce, 0);
    {
        Udp b(automatic, host_b);
        Udp heard(plain, host_a);
        const Udp unheard(plain, host_a);
        HandPeer peer(b.name());
        REQUIRE(eventually([&] { return passes(heard, b) && peer.ask(unheard).second; }));
        CHECK(peer.ask(heard, 1).second->verdict == Verdict::wrong_version);
        CHECK(!b->managed());
        REQUIRE(eventually([&] { return passes(heard, b) && peer.ask(heard).first.error == 0; }));
        CHECK(peer.ask(unheard).second->verdict == Verdict::not_yet);

        const auto [result, reply] = peer.ask(heard);
        const ud::LeaseHeader good{.ticket = reply->ticket};
        const ud::LeaseHeader forged{.ticket = reply->ticket ^ 0x100000};
        peer.send(result.queue_pair, forged.encode().bytes(), "forged");
        peer.send(result.queue_pair, {}, "no header");
        peer.send(result.queue_pair, good.encode().bytes(), "good");
        CHECK(b.receive() == "good");
        CHECK(b.source == heard.name());
        // As when a firewall begins to drop its datagrams.
        CHECK(eventually([&] {
            std::this_thread::sleep_for(100ms);
            return peer.ask(heard).second->verdict == Verdict::not_yet;
        }));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a native socket meets a peer that behaves as rdma-core does", "[ud]") {
    Rig rig(Link::infiniband, 0);
    {
        Udp ours(native, host_b);
        Udp theirs(plain, host_a);
        HandPeer peer(ours.name());
        const ud::Encoded tag = ud::UdpHeader{false, peer.port->number()}.encode(theirs.name());
        CHECK(ours.receive(MSG_DONTWAIT).empty());
        theirs.send(ours.name(), "no header");
        theirs.send(ours.name(), text_of(tag.bytes()) + "by UDP");

        // The answer comes before the program reads.
        const std::string answer = theirs.receive();
        const auto control = ud::UdpHeader::parse(bytes_of(answer), AF_INET);
        REQUIRE((control && control->control && answer.size() == 16));
        CHECK(ours.receive() == "by UDP");

        // Its unbound sockets leave their port out.
        peer.send(control->queue_pair, bytes_of("\x05\x08 bad"), "version");
        sockaddr_in6 v6{AF_INET6, 9, 0, in6addr_loopback, 0};
        const base::Address other_family(reinterpret_cast<sockaddr*>(&v6), sizeof v6);
        peer.send(control->queue_pair, ud::SourceHeader{other_family}.encode().bytes(), "IPv6");
        peer.send(control->queue_pair, ud::SourceHeader{address(host_a)}.encode().bytes(), "by UD");
        CHECK(ours.receive() == "by UD");
        CHECK(ours.source == theirs.name());

        ud::Messages arrived;
        REQUIRE(eventually([&] {
            ours.send(theirs.name(), "back");
            peer.port->collect(arrived);
            return !arrived.empty();
        }));
        CHECK(text_of(arrived.front()->bytes) ==
              text_of(ud::SourceHeader{ours.name()}.encode().bytes()) + "back");
        while (ud::Message* message = arrived.pop_front()) ud::QueuePair::recycle(*message);
        CHECK(theirs.receive() ==
              text_of(ud::UdpHeader{false, control->queue_pair, ud::Trial::offered}
                          .encode(ours.name())
                          .bytes()) +
                  "back");
        CHECK(ours.send(theirs.name(), std::string(2032, 'x')) == 2032);
        CHECK(ours.send(theirs.name(), std::string(2033, 'x')) == -EMSGSIZE);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a queue pair gives only what was sent to its own address", "[ud]") {
    Rig rig(Link::roce, 0);
    {
        Bell bell;
        HandPeer peer(address(host_b, 9));  // the card's other address is far_b
        for (const char* host : {host_b, far_b}) {
            const auto port = base::make_ref<ud::QueuePair>(bell, address(host));
            REQUIRE(port->open({16, 16, 0}) == 0);
            peer.send(port->number(), {}, "text");
            ud::Messages arrived;
            REQUIRE(eventually([&] { return port->collect(arrived), !arrived.empty(); }));
            CHECK(arrived.front()->bytes.empty() == (host == far_b));
            while (ud::Message* message = arrived.pop_front()) ud::QueuePair::recycle(*message);
            port->close();
        }
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a flood of sources costs a native socket at most 256 address handles", "[ud]") {
    Rig rig(Link::infiniband, 0);
    {
        Udp server(native, host_b);
        const std::string packet = text_of(ud::UdpHeader{false, 7}.encode(address(host_a)).bytes());
        for (int i = 0; i < 1500; ++i) {
            Udp(plain, host_a).send(server.name(), packet + "x");
            REQUIRE(server.receive() == "x");
        }
        const std::string live = rig.live_objects();
        CAPTURE(live);
        CHECK(std::stoi(live.substr(live.find("ah=") + 3)) <= 256);
        CHECK(std::stoi(live.substr(live.find("id=") + 3)) <= 16 + 1);
        CHECK(live.find("qp=1 ") != std::string::npos);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a forked child touches none of its parent's datagram queue pairs", "[ud]") {
    const config::Policy* policy = GENERATE(&automatic, &native);
    Rig rig(Link::roce, 0);
    {
        Udp a(*policy, host_a);
        Udp b(*policy, host_b);
        REQUIRE(promote(a, b));
        CHECK(in_child([&] {
            a->adopt();
            a.send(b.name(), "child");
            Udp c(*policy, host_a);
            Udp d(*policy, host_b);
            return promote(c, d) && rig.violations().empty();
        }));
        CHECK(b.receive() == "child");
    }
    CHECK(rig.faults() == "");
}

}  // namespace rs::test_double
