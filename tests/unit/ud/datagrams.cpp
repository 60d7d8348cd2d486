// Datagram headers byte for byte, the peer table, and the order of the two queues.
#include <arpa/inet.h>

#include <deque>
#include <string>
#include <thread>

#include "core/datagram/backoff.hpp"
#include "core/datagram/inbox.hpp"
#include "core/datagram/peer_table.hpp"
#include "core/datagram/probe.hpp"
#include "core/datagram/retained.hpp"
#include "core/ud/headers.hpp"
#include "tests/unit/catch.hpp"

namespace rs::datagram {
namespace {

using namespace std::chrono_literals;
using namespace ud;
using Data = std::vector<std::byte>;

Data hex(std::string text) {
    std::erase(text, ' ');
    Data data;
    for (std::size_t i = 0; i < text.size(); i += 2) {
        data.push_back(static_cast<std::byte>(std::stoi(text.substr(i, 2), nullptr, 16)));
    }
    return data;
}

Data bytes(const Encoded& encoded) {
    return {encoded.bytes().begin(), encoded.bytes().end()};
}

base::Address address(const std::string& host, std::uint16_t port) {
    sockaddr_in6 name{AF_INET6, htons(port), 0, {}, 0};
    const std::string v6 = host.find(':') == std::string::npos ? "::ffff:" + host : host;
    REQUIRE(inet_pton(AF_INET6, v6.c_str(), &name.sin6_addr) == 1);
    return {reinterpret_cast<sockaddr*>(&name), sizeof name};
}

constexpr const char* v6_host = "fd770000 00000000 00000000 00000002";

struct TestPeer {
    [[nodiscard]] bool in_use() const { return used; }
    base::Address address;
    unsigned calls = 0;
    bool used = false;
};

// Plays a reader. Upper-case letters come by UD and lower-case ones through the kernel.
class Reader {
public:
    void lane(char name, std::uint16_t kernel_before = 0) {
        Message& message = messages_.emplace_back();
        message.source = address("10.0.0.1", 1);
        message.source_queue_pair = static_cast<unsigned char>(name);
        message.kernel_before = kernel_before;
        inbox.push(message);
    }
    // A digit comes from another source, which does not use UD.
    void kernel(const std::string& names) { kernel_ += names; }

    std::string read(std::size_t most = 1000) {
        std::string order;
        while (order.size() < most) {
            const Inbox::Turn turn = inbox.turn(!kernel_.empty());
            if (turn == Inbox::Turn::nobody) break;
            if (turn == Inbox::Turn::lane) {
                order += static_cast<char>(inbox.pop().source_queue_pair);
                continue;
            }
            order += kernel_.front();
            kernel_.erase(0, 1);
            const bool plain = std::isdigit(order.back()) != 0;
            inbox.kernel_read(address("10.0.0.1", plain ? 2 : 1));
            if (!plain && leased) inbox.end_kernel_turn();
        }
        return order;
    }

    Inbox inbox;
    bool leased = true;

private:
    std::deque<Message> messages_;
    std::string kernel_;
};

}  // namespace

TEST_CASE("the UDP header is rdma-core's", "[ud]") {
    CHECK(bytes(UdpHeader{false, 0x123456}.encode(address("10.77.0.1", 9))) ==
          hex("55555555 04 00 10 00 00123456 0a4d0001"));
    CHECK(bytes(UdpHeader{true, 0x11}.encode(address("fd77::2", 9))) ==
          hex(std::string("55555555 06 07 1c 00 00000011") + v6_host));

    // The reserved byte, the top byte of the number and the address are ignored.
    const auto data = UdpHeader::parse(hex("55555555 04 00 10 ff ee123456 ffffffff 01"), AF_INET);
    REQUIRE(data);
    CHECK((!data->control && data->queue_pair == 0x123456));
    CHECK(UdpHeader::parse(hex("55555555 04 03 10 00 00000001 00000000"), AF_INET)->control);

    for (const char* bad :
         {"", "55555555 04 00 10 00 00000001 000000", "55555554 04 00 10 00 00000001 00000000",
          "55555555 06 00 10 00 00000001 00000000", "55555555 04 00 1c 00 00000001 00000000"}) {
        CHECK(!UdpHeader::parse(hex(bad), AF_INET));
    }
    CHECK(!UdpHeader::parse(hex("55555555 06 00 1c 00 00000001 00000000"), AF_INET6));
}

TEST_CASE("the UD header is rdma-core's", "[ud]") {
    const base::Address v4 = address("10.77.0.1", 0x1c06);
    const base::Address v6 = address("fd77::2", 0x1c06);
    const Data v4_bytes = hex("04 08 1c06 0a4d0001");
    const Data v6_bytes = hex(std::string("06 18 1c06 00000000") + v6_host);
    CHECK(bytes(SourceHeader{v4}.encode()) == v4_bytes);
    CHECK(bytes(SourceHeader{v6}.encode()) == v6_bytes);
    CHECK(SourceHeader::parse(v4_bytes)->source == v4);
    CHECK(SourceHeader::parse(v6_bytes)->source == v6);

    const auto mapped =
        SourceHeader::parse(hex("06 18 1c06 12345678 00000000 00000000 0000ffff 0a4d0001"));
    REQUIRE(mapped);
    CHECK((mapped->source == v4 && mapped->size == 24));

    for (const char* bad : {"", "04 08 1c06 0a4d00", "05 08 1c06 0a4d0001", "04 18 1c06 0a4d0001",
                            "06 08 1c06 0a4d0001", "06 18 1c06 00000000 fd77"}) {
        CHECK(!SourceHeader::parse(hex(bad)));
    }
}

TEST_CASE("the lease formats are fixed, and carry their version", "[ud]") {
    using Verdict = LeaseReply::Verdict;
    const Data header = hex("a4 03 0203 1122334455667788 0a0b0c0d");
    CHECK(bytes(LeaseHeader{LeaseHeader::Kind::resent, 0x203, 0x1122334455667788, 0x0a0b0c0d}
                    .encode()) == header);
    CHECK(bytes(LeaseHeader::parse(header)->encode()) == header);
    CHECK(!LeaseHeader::parse(hex("a3 00 0000 1122334455667788 00000000")));
    CHECK(!LeaseHeader::parse(hex("a4 0c 0000 1122334455667788 00000000")));
    CHECK(!LeaseHeader::parse(hex("a4 00 0000 1122334455667788 000000")));
    CHECK(!SourceHeader::parse(header));

    const Data request = hex("52535544 04 00 1c06 00123456 0035");
    CHECK(bytes(LeaseRequest{4, 0x1c06, 0x123456, 53}.encode()) == request);
    CHECK(bytes(LeaseRequest::parse(request)->encode()) == request);
    CHECK(LeaseRequest::parse(hex("52535544 01 00 0000 00000000 0000"))->version == 1);
    CHECK(!LeaseRequest::parse(Data(180)));

    const Data reply = hex("52535544 04 00 0400 1122334455667788 0135");
    CHECK(bytes(LeaseReply{Verdict::granted, 1024, 0x1122334455667788, 309}.encode()) == reply);
    CHECK(bytes(LeaseReply::parse(reply)->encode()) == reply);
    CHECK(LeaseReply::parse(hex("52535544 01 00 0400 1122334455667788 0135"))->verdict ==
          Verdict::wrong_version);
    CHECK(!LeaseReply::parse(hex("52535544 04 00 000f 1122334455667788 0135")));
    CHECK(!LeaseReply::parse(hex("52535544 04 00 0400 0000000000000000 0135")));
    CHECK(!LeaseReply::parse(hex("52535544 04 04 0400 1122334455667788 0135")));
    CHECK(!LeaseReply::parse(Data(136)));
}

TEST_CASE("a flood of sources displaces neither a busy peer nor one in use", "[ud]") {
    PeerTable<TestPeer> table(7);
    const base::Address busy = address("10.0.0.1", 1);
    const base::Address used = address("fd77::2", 1);
    const base::Address other = address("10.0.0.2", 0);
    table.find_or_add(busy)->calls = 50;
    table.find_or_add(used)->used = true;
    for (std::uint16_t port = 1; port < 20'000; ++port) {
        ++table.find_or_add(other.with_port(port))->calls;
    }
    std::size_t entries = 0;
    table.for_each([&entries](TestPeer& peer) {
        ++entries;
        peer.used = true;
    });
    CHECK(entries == PeerTable<TestPeer>::capacity);
    CHECK(table.find(busy)->calls == 50);
    CHECK(table[0xabcd00 + table.index_of(*table.find(used))].address == used);

    CHECK(table.find_or_add(address("10.0.0.3", 1)) == nullptr);
    table.erase(*table.find(busy));
    CHECK(table.find(busy) == nullptr);
    CHECK(table.find_or_add(busy)->calls == 0);
}

TEST_CASE("a backlog is read in the order in which it was sent", "[ud]") {
    Reader reader;
    reader.kernel("abc");
    reader.lane('D', 3);
    reader.lane('E');
    reader.kernel("f");
    reader.lane('G', 1);
    reader.kernel("h");
    CHECK(reader.read(6) == "abcDEf");
    reader.lane('I', 1);
    reader.lane('J');
    CHECK(reader.read() == "GhIJ");
}

TEST_CASE("a backlog keeps its order when its lease has run out", "[ud]") {
    Reader reader;
    reader.lane('A');
    reader.kernel("b");
    CHECK(reader.read(1) == "A");
    reader.lane('C', 1);
    reader.kernel("d");
    reader.leased = false;
    CHECK(reader.read() == "bCd");
}

TEST_CASE("a datagram that has overtaken one in the kernel waits, but not for long", "[ud]") {
    Reader reader;
    reader.lane('B', 1);
    reader.inbox.front().hold_until += 1h;
    CHECK(reader.read().empty());
    reader.kernel("a");
    CHECK(reader.read() == "aB");

    reader.lane('D', 1);
    std::this_thread::sleep_for(Inbox::longest_hold);
    CHECK(reader.read() == "D");
}

TEST_CASE("neither queue starves the other", "[ud]") {
    Reader reader;
    reader.kernel(std::string(500, '1'));
    reader.lane('A', LeaseHeader::uncounted);
    CHECK(reader.read(100).find('A') != std::string::npos);
    std::string order;
    for (int i = 0; i < 200; ++i) {
        reader.lane('B');
        order += reader.read(1);
    }
    CHECK(order.find('1') < 100);
    CHECK(order.find('B') < 100);
}

TEST_CASE("what has been peeked at is read next", "[ud]") {
    Reader reader;
    reader.kernel("a");
    reader.inbox.pin(reader.inbox.turn(true));
    reader.inbox.end_kernel_turn();
    reader.lane('B');
    CHECK(reader.read() == "aB");
}

TEST_CASE("the latest datagrams are retained, in order and with no gap", "[ud]") {
    Retained retained;
    const std::size_t buffers = GENERATE(16, 2000);
    REQUIRE(retained.reserve(16, 1000));
    std::string text(1000, 0);
    const iovec whole{text.data(), text.size()};
    for (std::uint32_t sequence = 0; sequence < 5000; ++sequence) {
        text[0] = static_cast<char>(sequence);
        if (sequence == 100) REQUIRE(retained.reserve(buffers, 1000));
        retained.add(7, sequence, {&whole, 1 + sequence % 1000});
    }
    std::size_t bytes = 0;
    std::size_t count = 0;
    std::optional<std::uint32_t> next;
    retained.for_each([&](const Retained::Entry& entry) {
        bytes += entry.size;
        ++count;
        return entry.size == 1 + entry.sequence % 1000 &&
               *static_cast<const char*>(entry.payload()) == static_cast<char>(entry.sequence) &&
               std::exchange(next, entry.sequence + 1).value_or(entry.sequence) == entry.sequence;
    });
    CHECK(next == 5000);
    CHECK(bytes > 230 << 10);
    CHECK(count >= buffers);
}

TEST_CASE("a probe waits for a pause, for up to half a second", "[ud]") {
    const base::Time start = base::now();
    Probe probe;
    CHECK(probe.due(start));
    probe.sent(start);
    base::Time time = start;
    while (!probe.due(time)) time += 100us;
    CHECK(time - start == 1s);
    probe.sent(time);
    CHECK(!probe.due(time + 499ms));
    CHECK(probe.due(time + 500ms));
}

TEST_CASE("mild failures do not lengthen the wait after a real one", "[ud]") {
    Backoff<10, 16'000> backoff;
    const base::Time now{};
    for (int i = 0; i < 20; ++i) backoff.failed(now, 250);
    CHECK(backoff.next() == now + 250ms);
    backoff.failed(now);
    CHECK(backoff.next() == now + 500ms);
    for (int i = 0; i < 20; ++i) backoff.failed(now);
    CHECK(backoff.next() == now + 16s);
}

}  // namespace rs::datagram
