// Seeded scenarios of occasions, signals, stops and kills under checked traffic both ways.
// RSTEST_ROUNDS says how many, from RSTEST_SEED on.
#include "tests/handover/director.hpp"
#include "tests/support/test.hpp"

namespace rs::test {
namespace {

class Scenario {
public:
    explicit Scenario(std::uint64_t seed) : random_(seed) {}

    // Returns how many bytes were written to a lane.
    std::uint64_t play() {
        for (Side& side : sides_) {
            side.end->seed = random_.next();
            side.end->by_epoll = random_.one_in(2);
            side.end->small_buffers = random_.one_in(3);
            side.end->has_elder = side.elder_waits = random_.one_in(6);
        }
        scene_.connect(true);
        for (Side& side : sides_) {
            side.end->with_signals = random_.one_in(2);
            side.end->reading = true;
            give_work(side);
        }
        for (std::size_t steps = 1 + random_.below(8); steps != 0; --steps) {
            usleep(random_.size(11));
            step(sides_[random_.below(2)]);
        }
        if (random_.one_in(2)) end_abruptly(random_.below(2));
        for (Side& side : sides_) resume(side);
        scene_.finish();
        for (const int reader : {0, 1}) judge(sides_[reader], sides_[1 - reader]);
        return scene_.a->lane_bytes + scene_.b->lane_bytes;
    }

    std::string story;

private:
    struct Side {
        Actor& end;
        const char* name;
        bool stopped = false;
        bool elder_waits = false;
        bool shared = false;  // someone who cannot see the lane has held it
    };

    void note(const Side& side, const std::string& what) {
        story += std::string(" ") + side.name + ":" + what;
    }

    void give_work(Side& side) {
        side.end->send_limit += random_.size(22);
        if (!side.stopped) side.end.order({});
    }

    void resume(Side& side) {
        side.stopped = false;
        side.end.resume();
        if (side.end.is_open()) side.end.order({});
    }

    void step(Side& side) {
        const std::size_t choice = random_.below(10);
        if (side.stopped) {
            note(side, "continue");
            resume(side);
        } else if (choice == 0) {
            note(side, "stop");
            side.end.stop();
            side.stopped = true;
        } else if (choice == 1) {
            side.end->reading = !side.end->reading;
            note(side, side.end->reading ? "read" : "no-read");
            side.end.order({});
        } else if (choice == 2 && random_.one_in(4)) {
            note(side, "wait");
            sleep_ms(55 + static_cast<int>(random_.below(40)));  // about when a pause comes
        } else if (choice <= 3) {
            give_work(side);
        } else {
            hand_over(side);
        }
    }

    void hand_over(Side& side) {
        const auto occasion =
            static_cast<Occasion>(random_.below(static_cast<std::size_t>(Occasion::shut_read)));
        const bool moves =
            between(occasion, Occasion::child_takes_over, Occasion::elder_child_after_kill) ||
            between(occasion, Occasion::exec, Occasion::pass);
        if (needs_elder(occasion) && !side.elder_waits) return;
        if (moves) side.elder_waits = false;
        note(side, occasion_names[static_cast<int>(occasion)]);
        side.end.order({Command::Kind::occasion, occasion});
        side.shared |= goes_blind(occasion) || between(occasion, Occasion::fork_and_exec_other,
                                                       Occasion::vfork_and_exec_other);
        const bool killed =
            occasion == Occasion::child_after_kill || occasion == Occasion::elder_child_after_kill;
        may_reset_ |= killed && (lane_is_remote() || needs_elder(occasion) || hand_overs_ != 0);
        // Nobody can resend the bytes of a killed owner's lane to a holder that cannot see it.
        owner_killed_ |= killed;
        // A child that cannot see the lane stays behind a stopped owner. After any hand-over, a
        // new lane may have been made behind its back.
        if (lane_is_remote() || needs_elder(occasion) || hand_overs_ != 0) side.end.resume();
        ++hand_overs_;
        give_work(side);
    }

    void end_abruptly(std::size_t index) {
        Side& side = sides_[index];
        Side& other = sides_[1 - index];
        // Half the time it has read everything, so that Linux would send a FIN.
        if (random_.one_in(2)) {
            for (Side& each : sides_) resume(each);
            side.end->reading = true;
            side.end.order({});
            quiet_ = eventually([&] {
                         return side.end->received == other.end->send_limit ||
                                other.end->write_is_shut || side.end->ending != Ledger::open;
                     }) &&
                     side.end->received == other.end->sent;
            give_work(side);
            usleep(random_.size(9));
        }
        abrupt_ = true;
        const auto occasion =
            static_cast<Occasion>(static_cast<std::size_t>(Occasion::close) + random_.below(3));
        if (side.stopped || random_.one_in(2)) {
            note(side, "kill");
            side.end.kill();
            may_reset_ |= lane_is_remote() || other.shared;
        } else {
            note(side, occasion_names[static_cast<int>(occasion)]);
            side.end.order({Command::Kind::occasion, occasion});
        }
    }

    void judge(const Side& reader, const Side& writer) const {
        const Outcome outcome = Scene::outcome(reader.end, writer.end);
        if (outcome.clean && !outcome.whole) fail("a silent loss: " + scene_.describe());
        const bool excused = may_reset_ || (owner_killed_ && (reader.shared || writer.shared));
        if (!outcome.clean && (!abrupt_ || quiet_) && !excused)
            fail("a reset: " + scene_.describe());
    }

    Random random_;
    Scene scene_;
    Side sides_[2] = {{scene_.a, "a"}, {scene_.b, "b"}};
    unsigned hand_overs_ = 0;
    bool abrupt_ = false;
    bool quiet_ = false;
    bool may_reset_ = false;
    bool owner_killed_ = false;
};

}  // namespace

TEST_CASE("random hand-overs lose nothing, and reset only where Linux would", "[random]") {
    std::uint64_t lane_bytes = 0;
    const std::uint64_t rounds = setting("RSTEST_ROUNDS", 200);
    for (std::uint64_t seed = first_seed(); seed < first_seed() + rounds; ++seed) {
        Scenario scenario(seed);
        try {
            lane_bytes += scenario.play();
        } catch (const std::exception& error) {
            FAIL_CHECK("seed " << seed << scenario.story << ": " << error.what());
        }
    }
    CHECK((lane_bytes > rounds * 1000) == lane_expected());
}

}  // namespace rs::test
