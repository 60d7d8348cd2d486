// Datagrams that wait for their reader, and paths that lose them.
#include <linux/filter.h>
#include <netinet/udp.h>
#include <sys/ioctl.h>

#include "core/ud/responder.hpp"
#include "tests/double/cases/udp.hpp"

namespace rs::test_double {
namespace {

// As a program without the library would.
std::vector<int> read_from_kernel(int fd, std::size_t count) {
    std::vector<int> numbers;
    for (char text[16]{}; numbers.size() < count && recv(fd, text, sizeof text - 1, 0) > 0;) {
        numbers.push_back(std::stoi(text));
        std::fill_n(text, sizeof text, 0);
    }
    return numbers;
}

// By one that is too large for UD.
void put_off_probe(Udp& from, Udp& to) {
    REQUIRE((from.send(to.name(), std::string(2000, 'x')) > 0 && !to.receive().empty()));
}

bool is_readable(const Udp& socket) {
    const guest::Lock lock(socket->mutex());
    return (socket->ready(POLLIN) & POLLIN) != 0;
}

}  // namespace

TEST_CASE("unread datagrams go with their socket to its next holder", "[ud]") {
    using status::Reason;
    const Reason reason =
        GENERATE(Reason::exec, Reason::passed, Reason::shared_by_fork, Reason::requested);
    Rig rig(Link::roce, 0);
    // If the sender is slow, they are recalled for having waited, and the rest go by UDP.
    CHECK(eventually([&] {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        REQUIRE(promote(a, b));
        put_off_probe(a, b);
        const std::uint64_t before = rig.counts().datagrams;
        const std::vector<int> sent = send_numbers(a, b, 100);
        b->evict(reason);
        b->await_return(occasion_for(reason));
        const bool went_by_ud = rig.counts().datagrams > before + 50;
        CHECK(read_from_kernel(b.fd(), sent.size()) == sent);
        CHECK(b.receive(MSG_DONTWAIT).empty());
        return went_by_ud;
    }));
    CHECK(rig.faults() == "");
}

TEST_CASE("unread datagrams outlast a change to either socket, and a hand-over", "[ud]") {
    const std::string change =
        GENERATE("connect", "peek", "poll and wait", "filter", "cork", "segment", "shutdown");
    CAPTURE(change);
    Rig rig(Link::roce, 0);
    CHECK(eventually([&] {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        REQUIRE(promote(a, b));
        put_off_probe(a, b);
        const std::uint64_t before = rig.counts().datagrams;
        const std::vector<int> sent = send_numbers(a, b, 40);
        rig.catch_up();
        const bool went_by_ud = rig.counts().datagrams > before + 20;
        const int one = 1;
        sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
        const sock_fprog filter{1, &drop};
        if (change == "connect") b->connect(b.fd(), a.name().get(), a.name().length());
        if (change == "peek") b.receive(MSG_PEEK);
        if (change == "filter")
            b->set_option(b.fd(), SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter);
        if (change == "cork") a->set_option(a.fd(), IPPROTO_UDP, UDP_CORK, &one, sizeof one);
        if (change == "segment") a->set_option(a.fd(), IPPROTO_UDP, UDP_SEGMENT, &one, sizeof one);
        if (change == "shutdown") a->shutdown(a.fd(), SHUT_WR);
        if (change == "poll and wait") {
            CHECK(is_readable(b));
            std::this_thread::sleep_for(std::chrono::milliseconds(3500));
        }
        b->leave(status::Reason::exec);
        std::vector<int> read = read_from_kernel(b.fd(), sent.size());
        std::ranges::sort(read);
        CHECK(read == sent);
        return went_by_ud;
    }));
    CHECK(rig.faults() == "");
}

TEST_CASE("a native socket that has given up its port gets nothing that is sent there", "[ud]") {
    Rig rig(Link::roce, 0);
    {
        Udp a(native, host_a);
        Udp b(native, host_b);
        REQUIRE(promote(a, b));
        const base::Address old_name = b.name();
        const sockaddr nobody{AF_UNSPEC, {}};
        REQUIRE(b->connect(b.fd(), &nobody, sizeof nobody) == 0);
        b->await_return(Occasion::request);
        for (int i = 0; i < 5; ++i) a.send(old_name, "late");
        rig.catch_up();
        CHECK(b.receive(MSG_DONTWAIT).empty());
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a forked child reads the native datagrams that its parent has left", "[ud]") {
    // As a daemon's parent does, inside daemon() or by itself; or because the child has knocked.
    enum class Parent : std::uint8_t { returns_first, closes, returns };
    const Parent parent = GENERATE(Parent::returns_first, Parent::closes, Parent::returns);
    Rig rig(Link::roce, 0);
    {
        Udp a(native, host_a);
        Udp b(native, host_b);
        REQUIRE(promote(a, b));
        const std::uint64_t before = a.info().lane_bytes_sent;
        const std::vector<int> sent = send_numbers(a, b, 100);
        CHECK(a.info().lane_bytes_sent > before + 100);
        rig.catch_up();  // a native sender keeps no copy of those on the wire
        const auto give_back = [&] {
            b->evict(status::Reason::requested);
            b->await_return(Occasion::request);
        };
        if (parent == Parent::returns_first) give_back();
        b->process_forking();
        note_fork([] {});
        int go[2];
        REQUIRE(pipe(go) == 0);
        const auto child = [&] {
            char byte = 0;
            int size = 0;
            if (read(go[0], &byte, 1) != 1) return false;
            b->adopt();
            if (b->ioctl(b.fd(), FIONREAD, &size) != 0 || size != 1 || b.receive(MSG_PEEK).empty())
                return false;
            std::vector<int> numbers;
            for (std::string text; !(text = b.receive(MSG_DONTWAIT)).empty();) {
                if (b.source == a.name()) numbers.push_back(std::stoi(text));
            }
            std::ranges::sort(numbers);  // one may have been a probe
            return numbers == sent;
        };
        CHECK(in_child(child, [&] {
            parent == Parent::closes ? b->close() : give_back();
            CHECK(write(go[1], "", 1) == 1);
        }));
        if (parent != Parent::closes) CHECK(b.receive(MSG_DONTWAIT).empty());
        for (const int end : go) close(end);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("native datagrams go back to UDP when only their RDMA path is lost", "[ud][cards]") {
    Rig rig(Link::roce, 0);
    {
        Udp a(native, host_a);
        Udp b(native, host_b);
        REQUIRE(promote(a, b));
        rig.limit_packets(0);
        CHECK(eventually([&] {
            a.send(b.name(), "ping");
            b.receive(MSG_DONTWAIT);
            return a.reason() == "lane_failed";
        }));
        for (int i = 0; i < 20; ++i) REQUIRE(passes(a, b));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a backlog moves to the kernel, also when its sender is about to close", "[ud]") {
    const bool sender_closes = GENERATE(false, true);
    Rig rig(Link::infiniband, 0);
    {
        std::optional<Udp> a(std::in_place, automatic, host_a);
        Udp b(automatic, host_b);
        REQUIRE(promote(*a, b));
        put_off_probe(*a, b);
        const std::vector<int> sent = send_numbers(*a, b, 100);
        if (sender_closes) a.reset();
        CHECK(read_from_kernel(b.fd(), sent.size()) == sent);
        CHECK(b.receive(MSG_DONTWAIT).empty());
        if (a) CHECK(promote(*a, b));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a backlog that fills every receive buffer is not read twice", "[ud]") {
    const bool is_handed_over = GENERATE(false, true);
    Rig rig(Link::roce, 0);
    {
        Udp a(automatic, host_a);
        Udp b(automatic, host_b);
        REQUIRE(promote(a, b));
        put_off_probe(a, b);
        send_numbers(a, b, 600);
        if (is_handed_over) b->leave(status::Reason::exec);
        std::this_thread::sleep_for(std::chrono::milliseconds(600));
        std::vector<int> read;
        for (std::string text; !(text = b.receive(MSG_DONTWAIT)).empty();)
            read.push_back(std::stoi(text));
        CHECK(read.size() > 100);
        CHECK(std::ranges::adjacent_find(read, std::greater_equal()) == read.end());
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a socket that cannot pin half of its queue stays on UDP", "[ud][cards]") {
    const config::Policy* handshake = GENERATE(&automatic, &native);
    Rig rig({.mtu = IBV_MTU_4096});
    rig.limit_pinned_memory(1 << 20);
    {
        Udp a(*handshake, host_a);
        Udp b(*handshake, host_b);
        CHECK(talk_until(a, b, [&] {
            return a.reason() == "no_pinned_memory" || b.reason() == "no_pinned_memory";
        }));
        CHECK(b.info().lane_bytes_received == 0);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a late request for a lease does not make resent datagrams come twice", "[ud]") {
    using Kind = ud::LeaseHeader::Kind;
    Rig rig(Link::roce, 0);
    {
        Udp b(automatic, host_b);
        Udp a(plain, host_a);
        HandPeer peer(b.name());
        HandPeer::Answer lease;
        REQUIRE(eventually([&] {
            return passes(a, b) && (lease = peer.ask(a)).second && lease.first.error == 0;
        }));
        const auto say = [&](Kind kind, std::uint16_t count, const char* text) {
            const ud::LeaseHeader header{kind, count, lease.second->ticket};
            peer.send(lease.first.queue_pair, header.encode().bytes(), text);
        };
        const std::chrono::milliseconds patience(250);
        const base::Time start = base::now();
        say(Kind::data, 0, "1");
        say(Kind::leaving, 0, "");
        REQUIRE(eventually([&] { return peer.hears(Kind::recall); }));
        peer.ask(a);
        std::this_thread::sleep_for(patience / 4);
        CHECK((!is_readable(b) || base::now() > start + patience));
        a.send(b.name(), "1");
        say(Kind::resent, 1, "");
        CHECK(read_from_kernel(b.fd(), 1) == std::vector{1});
        std::this_thread::sleep_for(2 * patience);
        CHECK(eventually([&] { return !is_readable(b); }));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("only sizes that the path has carried go by UD", "[ud][cards]") {
    const std::size_t largest = GENERATE(4096, 1024, 512);
    const config::Policy* handshake = GENERATE(&automatic, &native);
    Rig rig({.mtu = IBV_MTU_4096});
    rig.limit_packets(largest);
    {
        Udp a(*handshake, host_a);
        Udp b(*handshake, host_b);
        const auto tried = [&] { return rig.counts().datagrams_dropped >= 8; };
        REQUIRE((largest == 512 ? talk_until(a, b, tried) : promote(a, b)));
        for (const std::size_t size : {900, handshake == &native ? 2032 : 3000}) {
            const std::uint64_t before = b.info().lane_bytes_received;
            for (int i = 0; i < 20; ++i) {
                a.send(b.name(), payload(i, size));
                REQUIRE(b.receive() == payload(i, size));
            }
            CHECK((b.info().lane_bytes_received != before) == (size < largest));
        }
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("datagrams get new queue pairs after a failover or a new P_Key", "[ud][cards]") {
    const config::Policy* handshake = GENERATE(&automatic, &native);
    const auto change = GENERATE(&Fabric::fail_over, &Fabric::change_partition);
    Rig rig(Link::infiniband, 0);
    {
        Udp a(*handshake, host_a);
        Udp b(*handshake, host_b);
        REQUIRE(promote(a, b));
        const std::uint64_t made = rig.counts().queue_pairs;
        (rig.*change)(1);
        // Those that are sent before the sender hears of it are lost.
        const auto talk = [&] {
            a.send(b.name(), "ping");
            while (!b.receive(MSG_DONTWAIT).empty()) continue;
        };
        REQUIRE(eventually([&] { return talk(), rig.counts().queue_pairs > made; }));
        const std::uint64_t before = b.info().lane_bytes_received;
        CHECK(eventually([&] { return talk(), b.info().lane_bytes_received > before; }));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a new peer is reached after the GID table has changed", "[ud][cards]") {
    const config::Policy* handshake = GENERATE(&automatic, &native);
    Rig rig(Link::roce, 0);
    {
        Udp a(*handshake, host_a);
        Udp b(*handshake, host_b);
        REQUIRE(promote(a, b));
        rig.move_gids(1);
        Udp later(*handshake, host_a);
        CHECK(promote(later, b));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a native socket's traffic class and priority mark its datagrams", "[ud][cards]") {
    const bool is_late = GENERATE(false, true);
    Rig rig(Link::roce, 0);
    {
        Udp a(native, host_a);
        Udp b(native, host_b);
        if (is_late) REQUIRE(promote(a, b));
        const int traffic_class = 104;
        const int priority = 3;
        REQUIRE(a->set_option(a.fd(), IPPROTO_IP, IP_TOS, &traffic_class, sizeof(int)) == 0);
        REQUIRE(a->set_option(a.fd(), SOL_SOCKET, SO_PRIORITY, &priority, sizeof(int)) == 0);
        const std::uint64_t before = a.info().lane_bytes_sent;
        REQUIRE(talk_until(a, b, [&] { return a.info().lane_bytes_sent > before + 100; }));
        CHECK(rig.counts().marked_bytes > 100);
        CHECK(rig.counts().bytes_by_level[priority] == rig.counts().marked_bytes);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("the datagram service of a port below 1024 needs no privilege", "[ud][cards]") {
    Rig rig(Link::roce, 0);
    {
        const auto responder = base::make_ref<ud::Responder>(address(host_b, 53), [](auto&&...) {
            return ud::Responder::Answer{ud::LeaseReply{ud::LeaseReply::Verdict::not_yet}.encode()};
        });
        REQUIRE(responder->open() == 0);
        CHECK(HandPeer(address(host_b, 53)).look_up(ud::LeaseRequest{}.encode()).second);
        responder->close();
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("an old rdma-core on an old kernel is enough", "[ud][cards]") {
    Rig rig(Link::roce, 0);
    rig.use_old_system();
    {
        Udp a(native, host_a);
        Udp b(native, host_b);
        CHECK(promote(a, b));
    }
    CHECK(rig.faults() == "");
}

}  // namespace rs::test_double
