// The protocol against hand-made messages.
#include "tests/unit/catch.hpp"
#include "tests/unit/rc/end.hpp"

namespace rs::rc::test {
namespace {

using Words = std::vector<std::uint32_t>;
constexpr std::uint32_t credit = 0x80000000;
constexpr std::uint32_t consumed = 0x60000000;
constexpr std::uint32_t iomap = 0xC0000000;
constexpr std::uint32_t disconnect = 0xE0000000;
constexpr std::uint32_t shutdown = 0xE0000002;
constexpr std::uint32_t recall = 0xE1000000;
constexpr std::uint32_t recalled = 0xE2000000;

// An end that has met `peer` and published its second buffer.
struct Started : End {
    explicit Started(const Hello& peer = stock_hello(), const Shape& shape = {}) : End(shape) {
        REQUIRE(protocol.start(peer));
        messages();
    }
};

template <typename T>
T payload(const Action& action) {
    T value;
    REQUIRE(action.source.size == sizeof value);
    std::memcpy(&value, action.source.data, sizeof value);
    return value;
}

}  // namespace

TEST_CASE("the second buffer goes to slot 1, in the owner's byte order", "[rc]") {
    Hello peer = stock_hello();
    peer.big_endian = GENERATE(false, true);
    End end;
    REQUIRE(end.protocol.start(peer));
    const std::vector<Action> actions = end.actions();
    REQUIRE(actions.size() == 1);
    CHECK(actions[0].message.value().word() == credit + 384);
    CHECK(actions[0].address == 0x1010);
    CHECK(actions[0].key == 7);
    const bool same = peer.big_endian == host_is_big_endian;
    const std::uint64_t address = end.hello.buffer.address + 2048;
    CHECK(payload<Slot>(actions[0]).length == (same ? 2048 : 0x00080000));
    CHECK(payload<Slot>(actions[0]).address == (same ? address : __builtin_bswap64(address)));
}

TEST_CASE("a buffer is published again once it has been filled and read", "[rc]") {
    Started end;
    std::memcpy(end.window.data + 2045, "abcdef", 6);
    REQUIRE(end.receive(2048));
    REQUIRE(end.receive(3));
    CHECK(end.read(9, ReadMode::peek, 2045) == "abcdef");
    CHECK(end.read(2047, ReadMode::discard).size() == 2047);
    CHECK(end.actions().empty());
    CHECK(end.read(2) == "cd");
    const std::vector<Action> actions = end.actions();
    REQUIRE(actions.size() == 1);
    CHECK(actions[0].address == 0x1000);
    CHECK(payload<Slot>(actions[0]).address == end.hello.buffer.address);
}

TEST_CASE("writes fill each of the peer's buffers exactly, and take no more", "[rc]") {
    Hello peer = stock_hello();
    peer.buffer.length = 10;
    Started end(peer);
    end.set_slot(1, {0x200000, 5, 4});
    REQUIRE(end.receive(credit + 384));
    CHECK(end.write(std::string(20, 'x')) == 14);
    const std::vector<Action> actions = end.actions();
    REQUIRE(actions.size() == 2);
    CHECK(actions[0].address == 0x100000);
    CHECK(actions[0].message.value().word() == 10);
    CHECK(actions[1].address == 0x200000);
    CHECK(actions[1].key == 5);
    CHECK(actions[1].message.value().word() == 4);
}

TEST_CASE("a soft device gets fewer and larger messages than a card", "[rc]") {
    constexpr std::size_t mib = 1U << 20;
    const bool soft = GENERATE(false, true);
    Hello peer = extended_hello(false);
    peer.buffer.length = mib;
    Started end(peer, {.soft_device = soft, .ring = mib});
    CHECK(end.write(std::string(mib, 'x')) == (soft ? mib / 2 : mib / 4));
    const std::vector<Action> sent = end.actions();
    REQUIRE(sent.size() == 1);
    CHECK(sent[0].signalled);

    end.protocol.set_window(end.allocate(mib));
    CHECK(payload<Slot>(end.actions().at(0)).length == (soft ? mib / 2 : mib / 4));
}

TEST_CASE("credits wrap, and rdma-core's bit 16 is ignored", "[rc]") {
    Hello peer = stock_hello();
    peer.buffer.length = 100000;
    Started end(peer, {.window = 200000});
    std::uint32_t sent = 0;
    std::uint32_t limit = 384;
    bool valid = true;
    for (std::uint32_t count = 1; count <= 70000; ++count) {
        end.write("x");
        valid &= end.receive(1) && end.receive(credit + (sent & 0xFFFF) + 384);
        end.protocol.on_reposted();
        for (const std::uint32_t word : end.messages()) {
            if (word == 1) ++sent;
            if (word >= credit) limit += static_cast<std::uint16_t>(word - limit);
        }
        valid &= limit > count && limit <= count + 384;
    }
    CHECK(valid);
    CHECK(sent == 70000);
}

TEST_CASE("on iWARP some of rdma-core's receives are left for uncharged messages", "[rc]") {
    const bool iwarp = GENERATE(false, true);
    Hello peer = stock_hello();
    peer.credits = 16;
    Started end(peer, {.iwarp = iwarp});
    unsigned sent = 0;
    while (end.write("x") == 1) sent += end.messages().size();
    CHECK(sent == (iwarp ? 8 : 16));
}

TEST_CASE("a bad message is a violation", "[rc]") {
    Started end(stock_hello(), {.credits = 16, .iomap_entries = 2});
    SECTION("empty data") {
        CHECK_FALSE(end.receive(0));
    }
    SECTION("data past the buffer") {
        CHECK_FALSE(end.receive(2049));
    }
    SECTION("data with no buffer") {
        REQUIRE((end.receive(2048) && end.receive(2048)));
        CHECK_FALSE(end.receive(1));
    }
    SECTION("a credit overrun") {
        for (int i = 0; i < 16; ++i) REQUIRE(end.receive(1));
        CHECK_FALSE(end.receive(1));
    }
    SECTION("a limit that moves back") {
        CHECK_FALSE(end.receive(credit + 383));
    }
    SECTION("credits that were never used") {
        CHECK_FALSE(end.receive(credit + 385));
    }
    SECTION("a slot that wraps") {
        end.set_slot(1, {UINT64_MAX, 1, 2});
        CHECK_FALSE(end.receive(credit + 384));
    }
    SECTION("more buffers than slots") {
        for (unsigned index = 0; index < 4; ++index) end.set_slot(index, {4096, 1, 2});
        CHECK_FALSE(end.receive(credit + 384));
    }
    SECTION("a mapping past the table") {
        CHECK_FALSE(end.receive(iomap + 2));
    }
    SECTION("extensions that were not agreed") {
        for (const std::uint32_t word : {0x20000001U, consumed, 0xA0000001U}) {
            CHECK_FALSE(end.receive(word));
        }
    }
}

TEST_CASE("a bad extension message is a violation", "[rc]") {
    Started end(extended_hello(true), {.lane = true});
    SECTION("data before the commit") {
        CHECK_FALSE(end.receive(1));
    }
    SECTION("a commit with no grant") {
        CHECK_FALSE(end.receive(0xE7000000));
    }
    SECTION("a second commit") {
        end.protocol.grant(0);
        CHECK((end.receive(0xE7000000) && !end.receive(0xE7000000)));
    }
    SECTION("consuming what was not sent") {
        CHECK_FALSE(end.receive(consumed + 1));
    }
    SECTION("an answer to no recall") {
        CHECK_FALSE(end.receive(recalled));
    }
    SECTION("an unknown control") {
        CHECK_FALSE(end.receive(0xFF000000));
    }
}

TEST_CASE("what rdma-core discards is discarded", "[rc]") {
    Started end;
    for (const std::uint32_t word : {0x40000005U, 0xE0000001U, recall}) CHECK(end.receive(word));
    CHECK(end.messages().empty());
    CHECK_FALSE(end.protocol.ending().peer_shut_down);
}

TEST_CASE("SHUTDOWN follows the data, and ends the stream where it comes", "[rc]") {
    Started end;
    end.write("abc");
    end.protocol.finish(Message::shutdown);
    CHECK(end.write("d") == 0);
    CHECK(end.messages() == Words{3, shutdown});
    REQUIRE((end.receive(5) && end.receive(shutdown) && end.receive(7) && end.receive(shutdown)));
    CHECK(end.read(100).size() == 5);
    CHECK(end.protocol.ending().peer_disconnected);
    end.protocol.finish(Message::disconnect);
    CHECK(end.messages().empty());
    CHECK(end.protocol.finished());
}

TEST_CASE("a close is finished only when its DISCONNECT has completed", "[rc]") {
    Started end;
    end.protocol.finish(Message::disconnect);
    const std::vector<Action> actions = end.actions();
    REQUIRE(actions.size() == 1);
    CHECK(actions[0].message.value().word() == disconnect);
    CHECK(actions[0].signalled);
    CHECK_FALSE(end.protocol.finished());
    end.protocol.on_completed(actions[0].id);
    CHECK(end.protocol.finished());
}

TEST_CASE("small writes are gathered only behind a completion that is coming", "[rc]") {
    Started end;
    const bool answered = GENERATE(false, true);
    std::vector<Action> posted;
    for (int i = 0; i < 8; ++i) {
        end.write("x");
        for (const Action& action : end.actions()) posted.push_back(action);
    }
    REQUIRE(posted.size() == 8);
    if (answered) REQUIRE(end.receive(1));
    end.write("ab");
    CHECK(end.actions().size() == (answered ? 1 : 0));
    if (answered) return;
    end.write("cd");
    CHECK(end.actions().empty());
    for (const Action& action : posted) {
        if (action.signalled) end.protocol.on_completed(action.id);
    }
    CHECK(end.messages() == Words{4});
}

TEST_CASE("queued data leaves room for a CREDIT", "[rc]") {
    Started end(stock_hello(), {.iwarp = GENERATE(false, true)});
    for (unsigned i = 0; i < 2 * send_queue; ++i) {
        REQUIRE(end.receive(1));
        end.write("x");
        end.actions();
    }
    REQUIRE(end.protocol.ring().unsent() != 0);
    REQUIRE(end.receive(2048 - 2 * send_queue));
    end.read(2048);
    CHECK(end.actions().at(0).message.value().type() == Type::credit);
}

TEST_CASE("a slot that the card is still writing waits for its own CREDIT", "[rc]") {
    Hello peer = extended_hello(false);
    peer.buffer.length = 1;
    peer.credits = 16;
    Started end(peer);
    REQUIRE(end.write("x") == 1);
    end.actions();
    end.set_slot(1, {.length = 100});
    REQUIRE(end.receive(Message(Type::credit, peer.credits).word()));
    CHECK(end.write("y") == 0);
    end.set_slot(1, {0x200000, 11, 100});
    REQUIRE(end.receive(Message(Type::credit, Message::has_slot | peer.credits).word()));
    REQUIRE(end.write("y") == 1);
    CHECK(end.actions().at(0).address == 0x200000);
    CHECK_FALSE(end.receive(Message(Type::credit, Message::has_slot | peer.credits).word()));
}

TEST_CASE("IOMAP leaks no credit in either direction", "[rc]") {
    Hello peer = stock_hello();
    peer.credits = 16;
    peer.iomap_entries = 4;
    Started end(peer, {.credits = 16, .iomap_entries = 4});
    unsigned announced = 0;
    for (int i = 0; i < 100; ++i) {
        REQUIRE(end.receive(iomap + 1));
        end.protocol.on_reposted();
        end.protocol.announce(3, {});
        for (const std::uint32_t word : end.messages()) announced += word == iomap + 3 ? 1 : 0;
    }
    CHECK(announced == 100);
}

TEST_CASE("a mapping is announced after the slots, and before later data", "[rc]") {
    Hello peer = stock_hello();
    peer.iomap_entries = 4;
    peer.big_endian = !host_is_big_endian;
    Started end(peer);
    end.protocol.announce(1, {1, {2, 3, 4}});
    end.protocol.announce(2, {});
    end.write("x");
    const std::vector<Action> actions = end.actions();
    REQUIRE(actions.size() == 1);
    CHECK(actions[0].address == 0x1000 + 2 * 16 + 24);
    CHECK(payload<IomapEntry>(actions[0]).offset == 1ULL << 56);
    CHECK(payload<IomapEntry>(actions[0]).target.length == 4U << 24);
    end.protocol.on_completed(actions[0].id);
    CHECK(end.messages() == Words{iomap + 2, 1});
}

TEST_CASE("a placement uses the first mapping that holds its offset", "[rc]") {
    Started end(stock_hello(), {.iomap_entries = 2});
    const IomapEntry entries[] = {{100, {0x5000, 1, 10}}, {105, {0x6000, 2, 10}}};
    std::memcpy(end.tables.data + 4 * sizeof(Slot), entries, sizeof entries);
    REQUIRE((end.receive(iomap) && end.receive(iomap + 1)));
    CHECK(end.protocol.find_mapping(99).length == 0);
    CHECK(end.protocol.find_mapping(109).address == 0x5009);
    CHECK(end.protocol.find_mapping(109).length == 1);
    CHECK(end.protocol.find_mapping(110).address == 0x6005);
    CHECK(end.protocol.find_mapping(115).length == 0);

    const Buffer mapped = end.allocate(5);
    const Action action = end.protocol.place(mapped, end.protocol.find_mapping(110));
    CHECK(action.source.data == mapped.data);
    CHECK((action.signalled && !action.message));
    end.write("x");
    CHECK_FALSE(end.protocol.can_place());
}

TEST_CASE("a lane keeps its bytes until the peer has consumed them", "[rc]") {
    Started end(extended_hello(true), {.lane = true});
    end.protocol.grant(0);
    end.protocol.commit(0x0001000002000003);
    end.write(std::string(4000, 'a') + "bcd");
    CHECK(end.messages() ==
          Words{0xE4000000, 0xE5000001, 0xE6000002, 0xE7000003, 0xE3000400, 4003});
    CHECK(end.protocol.ring().room() == 93);
    CHECK(end.protocol.awaits_peer());
    REQUIRE(end.receive(consumed + 4001));
    end.protocol.set_ring(end.allocate(16384));
    const Buffer rest = end.protocol.ring().from(end.protocol.peer_consumed());
    CHECK(std::string(reinterpret_cast<char*>(rest.data), rest.size) == "cd");
    REQUIRE(end.receive(consumed + 2));
    CHECK_FALSE(end.protocol.awaits_peer());
}

TEST_CASE("an idle window is recalled, unless bytes cross the recall", "[rc]") {
    const bool crossed = GENERATE(false, true);
    Started end(extended_hello(false));
    end.protocol.shrink_window();
    CHECK(end.messages() == Words{recall});
    if (crossed) REQUIRE(end.receive(5));
    CHECK(end.protocol.inbound().uses(end.window.data, end.window.size));
    REQUIRE(end.receive(recalled));
    CHECK(end.read(9).size() == (crossed ? 5 : 0));
    const std::vector<Action> actions = end.actions();
    REQUIRE(actions.size() == 2);
    CHECK(actions[0].address == 0x1000);
    CHECK(payload<Slot>(actions[0]).length == (crossed ? 2048 : 256));
    CHECK(end.protocol.inbound().uses(end.window.data, end.window.size) == crossed);
}

TEST_CASE("ends that cannot talk do not start", "[rc]") {
    Hello peer = extended_hello(true);
    CHECK_FALSE(End().protocol.start(peer));
    peer.lane = {80, 0x11223344, 9};
    CHECK_FALSE(End({.lane = true}).protocol.start(peer));
    peer = stock_hello();
    peer.big_endian = !host_is_big_endian;
    CHECK_FALSE(End({.iwarp = true}).protocol.start(peer));
}

}  // namespace rs::rc::test
