// A lane's epochs, between two protocols.
#include "tests/unit/catch.hpp"
#include "tests/unit/rc/end.hpp"

namespace rs::rc::test {
namespace {

using Resend = RemoteLane::Resend;

// One direction, committed at TCP offset 7.
struct Direction {
    Direction() {
        REQUIRE((sender.protocol.start(receiver.hello) && receiver.protocol.start(sender.hello)));
        receiver.protocol.grant(0);
        sender.protocol.commit(7);
        exchange();
    }

    static bool deliver(End& from, End& to) {
        const std::vector<Action> actions = from.actions();
        for (const Action& action : actions) {
            if (action.source.size != 0) {
                std::memcpy(to.reach(action.address, action.key, action.source.size),
                            action.source.data, action.source.size);
            }
            if (action.message) REQUIRE(to.receive(action.message->word()));
            if (action.signalled) from.protocol.on_completed(action.id);
        }
        return !actions.empty();
    }
    void exchange() {
        for (bool moved = true; moved;) {
            moved = deliver(sender, receiver);
            moved = deliver(receiver, sender) || moved;
        }
    }
    void pass(const std::string& bytes, std::size_t read) {
        REQUIRE(sender.write(bytes) == bytes.size());
        exchange();
        REQUIRE(receiver.read(read) == bytes.substr(0, read));
    }
    RemoteLane::Stopped stop_sending() {
        sender.protocol.stop_sending();
        return sender.protocol.decide_resend();
    }

    End sender{{.lane = true}};
    End receiver{{.lane = true}};
};

}  // namespace

TEST_CASE("a resend from the epoch's start needs no record, and any other does", "[rc]") {
    Direction d;
    d.pass("abcdef", 4);
    const bool reported = GENERATE(false, true);
    if (reported) d.receiver.protocol.report();
    d.exchange();
    const RemoteLane::Stopped stopped = d.stop_sending();
    CHECK(stopped.from == (reported ? 4 : 0));
    CHECK(stopped.needs_record == reported);
    d.exchange();
    const RemoteLane::Incoming incoming = d.receiver.protocol.incoming();
    CHECK(incoming.resend == (reported ? Resend::coming : Resend::from_checkpoint));
    CHECK(std::memcmp(incoming.sample.data(), "abcdef", incoming.sample_size) == 0);
}

TEST_CASE("a STOP gets a resend from just where reading stopped, with no record", "[rc]") {
    Direction d;
    d.pass("abcdef", 4);
    d.receiver.protocol.stop_receiving(true);
    CHECK(d.receiver.protocol.inbound().readable() == 0);
    CHECK_FALSE(d.receiver.protocol.incoming().stop_delivered);
    d.exchange();
    CHECK(d.receiver.protocol.incoming().stop_delivered);
    CHECK(d.sender.protocol.peer_state().wants_return);
    const RemoteLane::Stopped stopped = d.stop_sending();
    CHECK((stopped.from == 4 && !stopped.needs_record));
    d.exchange();
    CHECK(d.receiver.protocol.incoming().resend == Resend::from_stop);
}

TEST_CASE("a STOP needs no credit", "[rc]") {
    Direction d;
    d.pass(std::string(200, 'x'), 0);
    // The sender is stopped, and returns none.
    for (int i = 0; i < 100; ++i) {
        d.receiver.read(1);
        d.receiver.protocol.report();
        for (const Action& action : d.receiver.actions())
            d.receiver.protocol.on_completed(action.id);
    }
    REQUIRE(d.receiver.messages().empty());
    d.receiver.protocol.stop_receiving(true);
    const auto actions = d.receiver.actions();
    REQUIRE(actions.size() == 1);
    const Message warning = actions[0].message.value_or(Message(0));
    CHECK(warning.control() == Control::stopping);
    CHECK(warning.operand() > 0);
    d.receiver.protocol.on_completed(actions[0].id);
    CHECK(d.receiver.messages() == std::vector{Message(Control::stop, 0).word()});
}

TEST_CASE("an idle lane agrees on a checkpoint, from which a resend needs no record", "[rc]") {
    Direction d;
    d.pass("abcdef", 6);
    d.receiver.protocol.report();
    d.exchange();
    CHECK_FALSE(d.receiver.protocol.incoming().settled);
    d.sender.protocol.propose_checkpoint();
    CHECK(d.sender.protocol.awaits_peer());
    d.exchange();
    CHECK_FALSE(d.sender.protocol.awaits_peer());
    CHECK(
        (d.receiver.protocol.incoming().settled && d.receiver.protocol.incoming().checkpoint == 6));
    d.sender.write("lost");
    const RemoteLane::Stopped stopped = d.stop_sending();
    CHECK((stopped.from == 6 && !stopped.needs_record));
}

TEST_CASE("a new epoch delivers none of the last one's bytes", "[rc]") {
    Direction d;
    d.pass("abcdef", 2);
    d.sender.write("unsent");
    d.stop_sending();
    d.receiver.protocol.end_epoch();
    d.receiver.protocol.grant(19);
    d.exchange();
    CHECK(d.sender.protocol.peer_state().grants == 2);
    CHECK(d.sender.protocol.peer_state().granted_at == 19);
    d.sender.protocol.commit(0x0001000002000003);
    d.pass("new", 3);
    CHECK(d.receiver.protocol.incoming().tcp_offset == 0x0001000002000003);
    d.receiver.protocol.report();
    d.exchange();
    CHECK(d.sender.protocol.backlog() == 0);
}

TEST_CASE("a lane takes no more than its limit", "[rc]") {
    Direction d;
    d.sender.protocol.set_limit(100);
    CHECK(d.sender.write(std::string(500, 'x')) == 100);
    d.exchange();
    d.receiver.read(30);
    d.exchange();
    CHECK(d.sender.write(std::string(500, 'x')) == 30);
}

}  // namespace rs::rc::test
