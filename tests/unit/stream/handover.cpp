// The hand-over's state machine, against a scripted world with no socket.
#include "core/stream/handover.hpp"

#include <vector>

#include "tests/unit/catch.hpp"

namespace rs::stream {
namespace {

using namespace std::chrono_literals;
using Actions = std::vector<Action>;
using Sending = Handover::Sending;
using Stage = event::Followed::Stage;
using Verdict = event::Followed::Verdict;
using Commit = event::Committed::Outcome;
using Resend = event::Resent::Outcome;
using status::Reason;
using enum Action;

struct World {
    // Returns the actions that change something.
    Actions run(Event event) {
        Actions done;
        for (Action action{}; (action = handover.step(event)) != none;) {
            REQUIRE(++steps < 100'000);
            (action <= follow_peer ? looks : done).push_back(action);
            event = answer(action);
        }
        return done;
    }
    Event answer(Action action) {
        switch (action) {
            case look_at_kernel:
                return kernel;
            case look_at_peer:
                return peer;
            case follow_peer:
                return event::Followed{stage, std::exchange(verdict, Verdict::fine), tcp_is_empty,
                                       false, other_holder_shut_read};
            case commit:
                return event::Committed{commit_outcome, taken};
            case resend:
                return event::Resent{resend_outcome};
            case grant:
                stage = Stage::open;
                return event::Done{};
            case ask:
            case ask_exactly:
                stage = Stage::closing;
                return event::News{};
            default:
                return event::Done{};
        }
    }
    Actions news() { return run(event::News{}); }
    Actions occur(Occasion occasion) { return run(event::Occurred{occasion, Reason::requested}); }
    Actions tick(bool backlog = true) {
        return run(event::Ticked{time += 30ms, taken, backlog, 50ms});
    }
    void promote() {
        ++peer.grants;
        news();
        REQUIRE(handover.sending() == Sending::lane);
    }
    void stall() {
        REQUIRE((tick().empty() && tick().empty()));
        REQUIRE(tick() == Actions{resend});
    }

    Handover handover{Reason::peer_gone};
    event::KernelSeen kernel;
    PeerState peer;
    Stage stage = Stage::paused;
    Verdict verdict = Verdict::fine;
    bool tcp_is_empty = false;
    bool other_holder_shut_read = false;
    Commit commit_outcome = Commit::done;
    Resend resend_outcome = Resend::whole;
    std::uint64_t taken = 0;
    base::Time time{};
    Actions looks;
    unsigned steps = 0;
};

}  // namespace

TEST_CASE("after a head start, writes wait briefly for the first grant", "[handover]") {
    World w;
    w.news();
    w.run(event::WroteTcp{1000});
    REQUIRE(w.handover.sending() == Sending::tcp);
    w.run(event::WroteTcp{1 << 20});
    REQUIRE(w.handover.sending() == Sending::draining);
    SECTION("it comes") {
        w.promote();
    }
    SECTION("it does not, however fast the reader is, and they never wait for it again") {
        for (int i = 0; i < 2; ++i, ++w.taken) w.tick();
        w.run(event::WroteTcp{1 << 20});
        CHECK(w.handover.sending() == Sending::tcp);
    }
}

TEST_CASE("the kernel is observed before the peer", "[handover]") {
    World w;
    w.news();
    CHECK(w.looks == Actions{look_at_kernel, look_at_peer, follow_peer});
}

TEST_CASE("a direction switches only when nobody uses it in the kernel", "[handover]") {
    World w;
    w.kernel.senders = w.kernel.receivers = true;
    CHECK(w.news().empty());
    w.kernel.receivers = false;
    CHECK(w.news() == Actions{grant});
    w.peer.grants = 1;
    CHECK(w.news().empty());
    w.kernel.senders = false;
    CHECK(w.news() == Actions{commit});
    CHECK(w.news().empty());
}

TEST_CASE("TCP's queue drains before the commit, unless its reader has stalled", "[handover]") {
    World w;
    w.news();
    w.peer.grants = 1;
    w.commit_outcome = Commit::queue_busy;
    CHECK(w.news() == Actions{commit});
    w.run(event::WroteTcp{});
    REQUIRE(w.handover.sending() == Sending::draining);
    SECTION("it drains") {
        for (; w.taken < 10; ++w.taken) w.tick();
        CHECK(w.handover.sending() == Sending::draining);
        w.commit_outcome = Commit::done;
        w.tick();
        CHECK(w.handover.sending() == Sending::lane);
    }
    SECTION("it stalls, and writes are held back less and less often") {
        for (const int writes : {1, 9, 65}) {
            for (int i = 0; i < 3; ++i) w.tick();
            int made = 0;
            for (; w.handover.sending() == Sending::tcp; ++made) {
                w.run(event::Writing{});
                w.run(event::WroteTcp{});
            }
            CHECK(made == writes);
        }
    }
}

TEST_CASE("a reader that moves, or has nothing to take, causes no pause", "[handover]") {
    World w;
    w.promote();
    for (; w.taken < 100; ++w.taken) CHECK(w.tick().empty());
    for (int i = 0; i < 100; ++i) CHECK(w.tick(i % 2 == 0).empty());
    CHECK(w.handover.pauses() == 0);
}

TEST_CASE("a stalled backlog goes to TCP, and the next grant brings the lane back", "[handover]") {
    World w;
    w.promote();
    w.stall();
    CHECK((w.handover.pauses() == 1 && w.handover.reason() == Reason::none));
    CHECK(w.run(event::Writing{}).empty());
    w.promote();
}

TEST_CASE("a reader that never takes from the lane is tried less and less often", "[handover]") {
    World w;
    w.promote();
    for (const int skipped : {0, 8, 64, 512}) {
        w.stall();
        ++w.peer.grants;
        int writes = 0;
        for (w.news(); w.handover.sending() == Sending::tcp; w.run(event::Writing{})) {
            w.run(event::WroteTcp{});
            ++writes;
        }
        CHECK(writes == skipped);
    }
    ++w.taken;
    w.stall();
    w.promote();
}

TEST_CASE("after a pause the receiver grants again once its program reads", "[handover]") {
    World w;
    w.news();
    CHECK(w.run(event::ReadTcp{}).empty());
    w.stage = Stage::paused;
    CHECK(w.news().empty());
    w.tcp_is_empty = GENERATE(false, true);
    CHECK((w.tcp_is_empty ? w.news() : w.run(event::ReadTcp{})) == Actions{grant});
}

TEST_CASE("each occasion does at once all that its row says", "[handover]") {
    const auto occasion =
        static_cast<Occasion>(GENERATE(range(0, static_cast<int>(Occasion::exec) + 1)));
    const Plan& plan = plan_for(occasion);
    World w;
    w.promote();
    Actions expected;
    if (plan.send != Plan::Send::keep) expected.push_back(resend);
    if (plan.send == Plan::Send::end) expected.push_back(end_sending);
    if (occasion == Occasion::shut_write) expected.push_back(shut_write);
    if (plan.receive != Plan::Receive::keep)
        expected.push_back(plan.receive == Plan::Receive::end ? ask : ask_exactly);
    CHECK(w.occur(occasion) == expected);
    CHECK(w.occur(occasion) ==
          (occasion == Occasion::shut_write ? Actions{shut_write} : Actions{}));
    CHECK_FALSE(w.handover.finished());
    w.stage = Stage::over;
    CHECK(w.news() == (occasion == Occasion::shut_read ? Actions{shut_read} : Actions{}));
    CHECK(w.handover.finished() == (plan.send == Plan::Send::end));
}

TEST_CASE("another holder's shutdown for reading is ours too", "[handover]") {
    World w;
    w.promote();
    w.stage = Stage::closing;
    w.other_holder_shut_read = true;
    CHECK(w.news().empty());
    CHECK(w.handover.shuts_read());
    w.stage = Stage::over;
    CHECK(w.news() == Actions{shut_read});
}

TEST_CASE("a FIN waits behind a resend that fell short", "[handover]") {
    World w;
    w.promote();
    w.resend_outcome = Resend::partial;
    CHECK(w.occur(Occasion::shut_write) == Actions{resend});
    CHECK(w.tick(false) == Actions{resend});
    CHECK(w.handover.shuts_write());
    w.resend_outcome = Resend::whole;
    CHECK(w.news() == Actions{resend, end_sending, shut_write});
}

TEST_CASE("the peer's request, its end and a dead connection each end sending", "[handover]") {
    World w;
    w.promote();
    const Reason reason = GENERATE(Reason::peer_returned, Reason::peer_gone, Reason::shut_down);
    w.peer.wants_return = reason == Reason::peer_returned;
    w.peer.gone = reason == Reason::peer_gone;
    w.kernel.dead = reason == Reason::shut_down;
    CHECK(w.news() == Actions{resend, end_sending});
    CHECK(w.handover.reason() == reason);
}

TEST_CASE("a dead peer's reset is disguised before anything can meet it", "[handover]") {
    World w;
    w.promote();
    w.kernel.dead = true;
    w.verdict = Verdict::peer_died;
    CHECK(w.news() == Actions{hang_up, resend, end_sending});
}

TEST_CASE("whatever could give a wrong byte resets the connection, and ends the lane",
          "[handover]") {
    World w;
    w.promote();
    const int fault = GENERATE(0, 1);
    w.peer.corrupt = fault == 0;
    w.verdict = fault == 1 ? Verdict::violation : Verdict::fine;
    CHECK(w.news() == Actions{reset, resend, end_sending});
    CHECK((w.handover.finished() && w.handover.hopeless()));
}

TEST_CASE("a resend in doubt resets the connection, and blames the lane", "[handover]") {
    World w;
    w.promote();
    w.verdict = Verdict::in_doubt;
    CHECK(w.news() == Actions{reset, resend, end_sending});
    CHECK(w.handover.reason() == Reason::lane_failed);
}

TEST_CASE("bytes that someone else wrote behind a backlog reset the connection", "[handover]") {
    World w;
    w.promote();
    w.resend_outcome = Resend::out_of_place;
    CHECK(w.occur(Occasion::request) == Actions{resend, reset, end_sending});
    CHECK(w.handover.finished());
}

TEST_CASE("counts that differ keep both directions on TCP", "[handover]") {
    World w;
    w.news();
    w.peer.grants = 1;
    w.commit_outcome = Commit::counts_differ;
    CHECK(w.news() == Actions{commit, end_sending, ask});
    CHECK((w.handover.reason() == Reason::uncounted_bytes && w.handover.hopeless()));
}

TEST_CASE("a forked child resends its parent's backlog, and never commits or grants",
          "[handover]") {
    World w;
    w.handover = Handover::inherited(Reason::peer_gone);
    w.peer.grants = 5;
    CHECK(w.occur(Occasion::second_holder) == Actions{resend, end_sending, ask_exactly});
}

}  // namespace rs::stream
