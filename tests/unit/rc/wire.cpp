// Hellos and messages, byte for byte, and the rendezvous rules.
#include <arpa/inet.h>

#include "core/rc/history.hpp"
#include "core/rc/rendezvous.hpp"
#include "tests/unit/catch.hpp"
#include "tests/unit/rc/end.hpp"

namespace rs::rc::test {
namespace {

std::vector<std::byte> from_hex(const std::string& text) {
    std::vector<std::byte> bytes;
    for (std::size_t at = 0; at < text.size(); at += text[at] == ' ' ? 1 : 2) {
        if (text[at] != ' ') bytes.push_back(std::byte(std::stoi(text.substr(at, 2), nullptr, 16)));
    }
    return bytes;
}

std::vector<std::byte> bytes_of(const Hello& hello, bool prefix = false) {
    const HelloBytes encoded = encode(hello, prefix);
    return {encoded.bytes.begin(), encoded.bytes.begin() + encoded.length};
}

std::vector<std::byte> with_tables(const std::string& start, const std::string& end = "") {
    return from_hex(start +
                    "0000000000001000 00000007 00000002 0000000000100000 00000009 00010000" + end);
}

base::Address address(const char* text, std::uint16_t port) {
    sockaddr_in v4{AF_INET, htons(port), {inet_addr(text)}, {}};
    return {reinterpret_cast<sockaddr*>(&v4), sizeof v4};
}

}  // namespace

TEST_CASE("a hello has rdma-core's layout", "[rc]") {
    Hello hello = stock_hello();
    hello.big_endian = false;
    CHECK(bytes_of(hello) == with_tables("01 02 0180 000000 00"));
    hello.big_endian = true;
    hello.iomap_entries = 256;
    CHECK(bytes_of(hello) == with_tables("01 03 0180 000000 81"));
    CHECK(bytes_of(hello, true) == with_tables(std::string(72, '0') + "01 03 0180 000000 81"));
}

TEST_CASE("our extensions use only the bytes that rdma-core ignores", "[rc]") {
    Hello hello = stock_hello();
    hello.big_endian = false;
    hello.extension = 1;
    CHECK(bytes_of(hello) == with_tables("01 06 0180 7273 01 00"));
    hello.lane = lane_name;
    const auto lane = with_tables("4c 06 0180 7273 01 00", "0050 0000 11223344 0102030405060708");
    CHECK(bytes_of(hello) == lane);
    CHECK(decode_hello(lane, false).value().lane == lane_name);
    CHECK_FALSE(decode_hello(std::span(lane).first(55), false));
    // Someone else's use of the flag.
    CHECK(decode_hello(with_tables("01 06 0180 0000 01 00"), false).value().extension == 0);
}

TEST_CASE("rdma-core's hello is read, with padding and with any prefix", "[rc]") {
    const bool prefix = GENERATE(false, true);
    const Hello hello =
        decode_hello(with_tables(std::string(prefix ? 72 : 0, 'e') + "01 03 0180 000000 81",
                                 std::string(32, '0')),
                     prefix)
            .value();
    CHECK(hello.big_endian);
    CHECK(hello.extension == 0);
    CHECK(hello.credits == 384);
    CHECK(hello.iomap_entries == 256);
    CHECK(hello.table.address == 0x1000);
    CHECK(hello.table.key == 7);
    CHECK(hello.table.length == 2);
    CHECK(hello.buffer.address == 0x100000);
    CHECK(hello.buffer.key == 9);
    CHECK(hello.buffer.length == 65536);
    CHECK_FALSE(hello.lane);
    CHECK(decode_hello(with_tables("01 00 0180 000000 81"), false).value().iomap_entries == 0);
}

TEST_CASE("a hello that cannot work is refused", "[rc]") {
    const auto refused = [](auto spoil) {
        Hello hello = stock_hello();
        spoil(hello);
        return !decode_hello(bytes_of(hello), false);
    };
    CHECK_FALSE(refused([](Hello& /*hello*/) {}));
    CHECK(refused([](Hello& hello) { hello.credits = 0; }));
    CHECK(refused([](Hello& hello) { hello.table.length = 1; }));
    CHECK(refused([](Hello& hello) { hello.table.length = 1U << 28; }));
    CHECK(refused([](Hello& hello) { hello.table.address = UINT64_MAX - 16; }));
    CHECK(refused([](Hello& hello) { hello.buffer.length = 0; }));
    CHECK(refused([](Hello& hello) { hello.buffer.address = UINT64_MAX - 16; }));
    CHECK_FALSE(decode_hello(with_tables("02 02 0180 000000 00"), false));
    const auto good = with_tables("01 02 0180 000000 00");
    CHECK_FALSE(decode_hello(std::span(good).first(39), false));
    CHECK_FALSE(decode_hello(good, true));
}

TEST_CASE("iomap sizes are rounded as the hello scales them", "[rc]") {
    CHECK(round_iomap_entries(128) == 128);
    CHECK(round_iomap_entries(255) == 128);
    CHECK(round_iomap_entries(300) == 256);
    CHECK(round_iomap_entries(1000000) == 32512);
}

TEST_CASE("a message is a type and a value", "[rc]") {
    CHECK(Message::data(2048, 0).word() == 0x00000800);
    CHECK(Message::data(2048, 3).word() == 0x20600800);
    CHECK(Message(Type::credit, 384).word() == 0x80000180);
    CHECK(Message(Type::iomap, 1).word() == 0xC0000001);
    CHECK(Message(Type::control, Message::disconnect).word() == 0xE0000000);
    CHECK(Message(Type::control, Message::shutdown).word() == 0xE0000002);
    CHECK(Message(Control::commit_low, 0x11223344).word() == 0xE7223344);
}

TEST_CASE("both ends give a lane the same name, and no other connection's", "[rc]") {
    const base::Address client = address("10.0.0.1", 40000);
    const base::Address server = address("10.0.0.2", 80);
    const LaneName name = name_of({client, server, true, {}});
    CHECK(name.server_port == 80);
    CHECK(name == name_of({server, client, false, {}}));
    CHECK(name != name_of({client, address("10.0.0.3", 80), true, {}}));
}

TEST_CASE("iWARP is dialled only when asked for", "[rc]") {
    CHECK_FALSE(allows_iwarp({}));
    config::Policy policy;
    policy.via_given = true;
    CHECK(allows_iwarp(policy));
    policy = {};
    policy.require = true;
    CHECK(allows_iwarp(policy));
}

TEST_CASE("a hello carries an MTU and a knock in flags that rdma-core ignores", "[rc]") {
    Hello hello = extended_hello(true);
    hello.mtu = 3;
    hello.knock = true;
    CHECK((std::to_integer<int>(bytes_of(hello)[1]) & 0xf8) == 0x38);
    const Hello read = decode_hello(bytes_of(hello), false).value();
    CHECK((read.mtu == 3 && read.knock));
    hello.mtu = 6;
    CHECK_FALSE(decode_hello(bytes_of(hello), false));
}

TEST_CASE("a connection whose lanes keep stalling rests for longer each time", "[rc]") {
    const LaneName name{1, 0x5eed, 0};
    history::failed(name, false);
    for (const int seconds : {0, 4, 16, 48, 48}) {
        const base::Time before = base::now();
        history::failed(name, true);
        const base::Time start = history::of(name).rests_until - std::chrono::seconds(seconds);
        CHECK((history::of(name).failed && start >= before && start <= base::now()));
        history::recovered(name);
        CHECK_FALSE(history::of(name).failed);
    }
}

TEST_CASE("a silent host is remembered for a while, and the oldest makes way", "[rc]") {
    constexpr auto memory = std::chrono::seconds(30);
    Hosts silent(memory);
    const base::Time start = base::now();
    silent.add(address("10.0.0.1", 1), start);
    CHECK(silent.contains(address("10.0.0.1", 2), start));
    CHECK_FALSE(silent.contains(address("10.0.0.2", 1), start));
    CHECK_FALSE(silent.contains(address("10.0.0.1", 1), start + memory));
    for (int host = 1; host <= 64; ++host) {
        silent.add(address(("10.0.1." + std::to_string(host)).c_str(), 1),
                   start + std::chrono::milliseconds(host));
    }
    CHECK_FALSE(silent.contains(address("10.0.0.1", 1), start));
    CHECK(silent.contains(address("10.0.1.1", 1), start));
    silent.remove(address("10.0.1.1", 2));
    CHECK_FALSE(silent.contains(address("10.0.1.1", 1), start));
}

}  // namespace rs::rc::test
