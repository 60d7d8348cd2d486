// The order of one sender's datagrams, when some go by UD and some by UDP.
#include <numeric>

#include "tests/double/cases/udp.hpp"

namespace rs::test_double {
namespace {

// Numbered datagrams, which must be read in order. One in seven is too large for UD.
struct MixedFlow {
    Udp& from;
    Udp& to;
    int sent = 0;
    int read = 0;
    bool gave_up = false;  // on a fence, as a sender does if the machine holds the receiver up

    void send() { send(sent % 7 == 0 ? 1500 : 0); }
    void send(std::size_t padding) {
        const base::Time start = base::now();
        REQUIRE(from.send(to.name(), std::to_string(sent++) + std::string(padding, ' ')) > 0);
        gave_up |= base::now() - start >= std::chrono::milliseconds(50);
    }
    void receive() { REQUIRE((std::stoi(to.receive()) == read++ || gave_up)); }
    // Until a recall.
    void stall() {
        REQUIRE(eventually([&] {
            catch_up();
            send();
            std::this_thread::sleep_for(std::chrono::milliseconds(100));
            return to.reason() == "paused";
        }));
    }
    // The reader keeps pace, and never catches up.
    void run_behind() {
        for (int i = 0; i < 30; ++i) send();
        for (int i = 0; i < 300; ++i, std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
            send();
            receive();
        }
    }
    void catch_up() {
        while (read != sent) receive();
        gave_up = false;
    }
};

}  // namespace

TEST_CASE("a slow reader gets each datagram once, in order", "[ud][concurrent]") {
    using std::chrono::milliseconds;
    // How often it pauses, and for how long.
    const auto [handshake, every, pause] = GENERATE(table<const config::Policy*, int, int>(
        {{&automatic, 1, 12}, {&automatic, 20, 150}, {&automatic, 150, 1200}, {&native, 1, 12}}));
    Rig rig(Link::roce, 0);
    {
        Udp a(*handshake, host_a);
        Udp b(*handshake, host_b);
        REQUIRE(promote(a, b));
        auto sent = std::async(std::launch::async,
                               [&] { return send_numbers(a, b, 200, milliseconds(8)); });
        std::vector<int> read;
        while (read.size() < 200) {
            if (read.size() % every == 0) std::this_thread::sleep_for(milliseconds(pause));
            read.push_back(std::stoi(b.receive()));
        }
        CHECK(read == sent.get());
        CHECK(b.receive(MSG_DONTWAIT).empty());
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a reader whose backlog was recalled gets UD again once it has caught up", "[ud]") {
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        REQUIRE(promote(a, b));
        MixedFlow flow{a, b};
        flow.stall();
        const std::uint64_t before = a.info().lane_bytes_sent;
        flow.run_behind();
        CHECK(a.info().lane_bytes_sent == before);
        flow.catch_up();
        CHECK(promote(a, b));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a sender of mixed sizes stays on UDP until the reader has caught up", "[ud]") {
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        MixedFlow flow{a, b};
        flow.run_behind();
        CHECK(a.info().lane_bytes_sent == 0);
        CHECK(eventually([&] { return b.reason() == "paused"; }));
        flow.catch_up();
        CHECK(promote(a, b));
        flow.run_behind();
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a sender's first large datagram does not overtake its first by UD", "[ud]") {
    const int behind = GENERATE(1, 30);
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        MixedFlow flow{a, b};
        for (int i = 0; i < behind; ++i) flow.send(0);
        REQUIRE(eventually([&] {
            flow.send(0);
            if (a.info().lane_bytes_sent != 0) return true;
            flow.receive();
            return false;
        }));
        flow.send(1500);
        flow.send(0);
        flow.catch_up();
        CHECK(b.receive(MSG_DONTWAIT).empty());
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a datagram for UDP takes the unread ones before it along", "[ud]") {
    const int before = GENERATE(1, 40, 3000);
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        std::vector<int> in_kernel;
        MixedFlow flow{a, b};
        REQUIRE(eventually([&] {
            while (!b.receive(MSG_DONTWAIT).empty()) continue;
            REQUIRE(promote(a, b));
            flow.gave_up = false;
            for (flow.sent = 0; flow.sent < before;) flow.send(0);
            flow.send(1500);
            return !flow.gave_up;
        }));
        for (char text[16]{}; sys::call(SYS_recvfrom, b.fd(), text, 15, MSG_DONTWAIT, 0, 0) > 0;) {
            in_kernel.push_back(std::stoi(text));
            std::ranges::fill(text, 0);
        }
        // No queue holds 3,000.
        CHECK(std::ssize(in_kernel) >= std::min(before + 1, 200));
        CHECK(std::ranges::adjacent_find(in_kernel, std::greater_equal{}) == in_kernel.end());
        if (before < 200) CHECK(b.receive(MSG_DONTWAIT).empty());
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a long backlog outlasts fences, and other senders' datagrams", "[ud]") {
    const bool peeks = GENERATE(false, true);
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        Udp other(plain, host_a);
        const int room = 4 << 20;
        if (b->set_option(b.fd(), SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room) != 0) {
            WARN("skipped: so large a buffer needs CAP_NET_ADMIN");
            return;
        }
        REQUIRE(promote(a, b));
        MixedFlow flow{a, b};
        for (const int count : {700, 60, 10}) {
            for (int i = 0; i < count; ++i) flow.send(900);
            if (peeks) b.receive(MSG_PEEK);
            for (int i = 0; i < 100; ++i) other.send(b.name(), "other");
            flow.send(1500);
        }
        std::vector<int> read;
        while (std::ssize(read) < flow.sent) {
            const std::string text = b.receive();
            if (text != "other") read.push_back(std::stoi(text));
        }
        if (flow.gave_up) std::ranges::sort(read);
        std::vector<int> all(flow.sent);
        std::iota(all.begin(), all.end(), 0);
        CHECK(read == all);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a datagram that a poll has reported stays readable while its sender resends", "[ud]") {
    using Kind = ud::LeaseHeader::Kind;
    Rig rig(Link::roce, 0);
    {
        Udp b(automatic, host_b);
        Udp source(plain, host_a);
        HandPeer peer(b.name());
        HandPeer::Answer lease;
        REQUIRE(eventually(
            [&] { return passes(source, b) && (lease = peer.ask(source)).first.error == 0; }));
        const auto say = [&](Kind kind, std::uint32_t sequence, const std::string& text) {
            const ud::LeaseHeader header{kind, 0, lease.second->ticket, sequence};
            peer.send(lease.first.queue_pair, header.encode().bytes(), text);
        };
        const auto is_readable = [&] {
            const guest::Lock lock(b->mutex());
            return (b->ready(POLLIN) & POLLIN) != 0;
        };
        say(Kind::data, 0, "first");
        say(Kind::data, 1, "second");
        REQUIRE(eventually(is_readable));
        say(Kind::fence, 2, "");
        REQUIRE(eventually([&] { return is_readable() && peer.hears(Kind::clear); }));
        auto read = std::async(std::launch::async, [&] { return b.receive(MSG_DONTWAIT); });
        std::this_thread::sleep_for(10ms);
        for (const char* text : {"first", "second"}) REQUIRE(source.send(b.name(), text) > 0);
        peer.send(lease.first.queue_pair,
                  ud::LeaseHeader{Kind::cleared, 2, lease.second->ticket, 0}.encode().bytes(), "");
        CHECK(read.get() == "first");
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("threads that share a socket keep their own order across fences", "[ud][concurrent]") {
    Rig rig(Link::roce, 4);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        REQUIRE(promote(a, b));
        constexpr int each = 600;
        std::atomic<bool> gave_up = false;
        std::atomic<int> unread = 0;
        const auto send = [&](char name, int large_every) {
            for (int i = 0; i < each; ++i, std::this_thread::sleep_for(500us)) {
                while (unread > 50) std::this_thread::sleep_for(1ms);
                ++unread;
                const std::string padding(i % large_every == 1 ? 1500 : 0, ' ');
                const base::Time start = base::now();
                a.send(b.name(), name + std::to_string(i) + padding);
                if (base::now() - start >= 50ms) gave_up = true;
            }
        };
        std::array<std::vector<int>, 2> read;
        {
            const std::jthread first(send, 'a', 100);
            const std::jthread second(send, 'b', each);
            for (int i = 0; i < 2 * each; ++i, --unread, std::this_thread::sleep_for(200us)) {
                const std::string text = b.receive();
                read.at(text.at(0) - 'a').push_back(std::stoi(text.substr(1)));
            }
        }
        std::vector<int> all(each);
        std::iota(all.begin(), all.end(), 0);
        for (std::vector<int>& numbers : read) {
            if (gave_up) std::ranges::sort(numbers);
            CHECK(numbers == all);
        }
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("one sender's recall costs another no lease", "[ud]") {
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        Udp other(plain, host_a);
        REQUIRE(promote(a, b));
        MixedFlow flow{a, b};
        flow.stall();
        flow.catch_up();
        HandPeer peer(b.name());
        // The socket is never empty from here on.
        REQUIRE(other.send(b.name(), "ping") > 0);
        CHECK(eventually([&] { return passes(other, b) && peer.ask(other).first.error == 0; }));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a burst of mixed sizes keeps its order, and then goes by UDP", "[ud][concurrent]") {
    Rig rig(Link::roce, 4);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        REQUIRE(promote(a, b));
        MixedFlow flow{a, b};
        CHECK(eventually([&] {
            const int first = flow.sent;
            auto reader = std::async(std::launch::async, [&] {
                bool in_order = true;
                for (int i = 0; i < 30; ++i) in_order &= std::stoi(b.receive()) == first + i;
                return in_order;
            });
            for (int i = 0; i < 30; ++i) flow.send();
            REQUIRE((reader.get() || flow.gave_up));
            return a.reason() == "mixed_sizes";
        }));
    }
    CHECK(rig.faults() == "");
}

}  // namespace rs::test_double
