// A peer is killed or stopped at RSTEST_ROUNDS seeded points, while both ends promote and return.
#include <sys/wait.h>

#include <ctime>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

struct Record {
    Progress survivor;
    Progress victim;
    std::atomic<bool> finish;
    std::atomic<bool> victim_saw_clean_end;
};

// One end's event loop, which never blocks on its peer for more than a millisecond.
struct Loop {
    void step() {
        pollfd entry{fd, static_cast<short>(POLLIN | (sending ? POLLOUT : 0)), 0};
        poll(&entry, 1, 1);
        if (sending) note(traffic.send_some(MSG_DONTWAIT));
        traffic.maybe_return();
        const long got = traffic.receive_some(MSG_DONTWAIT);
        note(got);
        ended = got <= 0 && got != -EAGAIN;
    }
    void note(long outcome) {
        if (outcome >= 0 || outcome == -EAGAIN) return;
        if (outcome != -ECONNRESET && outcome != -EPIPE) fail("error " + std::to_string(outcome));
        failed = true;
        sending = false;
    }
    void stop_sending() {
        if (std::exchange(sending, false)) shutdown(fd, SHUT_WR);
    }

    int fd;
    Traffic traffic;
    bool sending;
    bool ended = false;
    bool failed = false;
};

// The kernel sends the signal from a timer, so it lands on any instruction of any thread.
void signal_self_after(int number, std::size_t microseconds) {
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = number;
    timer_t timer{};
    must(timer_create(CLOCK_MONOTONIC, &event, &timer), "timer_create");
    const itimerspec when{{}, {0, static_cast<long>(microseconds) * 1000}};
    must(timer_settime(timer, 0, &when, nullptr), "timer_settime");
}

// A connection to a child that gets `number` at a seeded point: counted from its first call in
// half of the rounds, and from its first promotion in the rest.
struct Scene {
    Scene(std::uint64_t seed, int number) : random(seed) {
        const Listener listener;
        const bool victim_dials = random.one_in(2);
        const bool after_promotion = random.one_in(2);
        const std::size_t delay = 1 + random.below(setting("RSTEST_WINDOW_US", 4000));
        victim = Child([&] {
            const Fd own = victim_dials ? dial(listener.address) : listener.accept();
            Loop loop{own, Traffic(own, ~seed, record->victim), true};
            while (after_promotion && record->victim.promotions == 0) loop.step();
            signal_self_after(number, delay);
            while (!loop.ended) {
                if (record->finish) loop.stop_sending();
                loop.step();
            }
            record->victim_saw_clean_end = !loop.failed;
        });
        fd = victim_dials ? listener.accept() : dial(listener.address);
    }

    Random random;
    Shared<Record> record;
    Child victim;
    Fd fd;
};

// Each returns whether the survivor had a lane when it happened.
bool kill_once(std::uint64_t seed) {
    Scene scene(seed, SIGKILL);
    Record& record = *scene.record;
    // Only a survivor that sends nothing can see a clean end.
    Loop loop{scene.fd, Traffic(scene.fd, seed, record.survivor), scene.random.one_in(2)};
    while (!loop.ended) loop.step();
    expect(scene.victim.wait() == -SIGKILL, "the victim to die of SIGKILL");
    if (!loop.failed && record.survivor.received < record.victim.sent) {
        fail("a clean EOF, " + std::to_string(record.victim.sent - record.survivor.received) +
             " bytes early");
    }
    return info(scene.fd).lane_received != 0;
}

bool stop_once(std::uint64_t seed) {
    Scene scene(seed, SIGSTOP);
    Record& record = *scene.record;
    Loop loop{scene.fd, Traffic(scene.fd, seed, record.survivor), true};
    for (siginfo_t change{}; change.si_pid == 0 && !loop.ended;) {
        loop.step();
        waitid(P_PID, scene.victim.pid(), &change, WSTOPPED | WNOHANG | WNOWAIT);
    }
    // Nobody resumes the victim until these calls have returned.
    for (std::size_t steps = scene.random.below(12); steps > 0; --steps) loop.step();
    if (scene.random.one_in(2)) request_return(scene.fd);
    expect(!loop.ended && !loop.failed, "a stopped peer to cause no error");
    const bool had_lane = info(scene.fd).lane_received != 0;
    const bool closes = scene.random.one_in(3);
    if (closes) {
        scene.fd.close();
    } else {
        loop.stop_sending();
    }
    record.finish = true;
    scene.victim.resume();
    while (!closes && !loop.ended) loop.step();
    expect(scene.victim.wait() == 0, "the victim to finish");
    if (!closes) {
        expect(!loop.failed && record.victim_saw_clean_end, "a clean end on both sides");
        expect(record.survivor.received == record.victim.sent, "all of the victim's bytes");
    }
    if (record.victim_saw_clean_end) {
        expect(record.victim.received == record.survivor.sent, "all of the survivor's bytes");
    }
    return had_lane;
}

void at_seeded_points(bool (*once)(std::uint64_t)) {
    const std::uint64_t rounds = setting("RSTEST_ROUNDS", 1000);
    pattern(0, 0);  // made once, before the forks
    { const Pair first; }
    const std::size_t descriptors = descriptor_count() + 4;
    const std::size_t mappings = mapping_count() + 32;
    std::uint64_t with_lane = 0;
    std::uint64_t points = 0;
    // A short run may hit only early points.
    while (points < rounds || (lane_expected() && with_lane == 0 && points < rounds + 50)) {
        const std::uint64_t seed = first_seed() + points++;
        INFO("RSTEST_SEED=" << seed);
        REQUIRE_NOTHROW(with_lane += once(seed) ? 1 : 0);
    }
    std::printf("%lu points, %lu after bytes had crossed a lane\n", points, with_lane);
    if (lane_expected()) REQUIRE(with_lane > 0);
    REQUIRE(eventually([&] { return descriptor_count() <= descriptors; }));
    REQUIRE(eventually([&] { return mapping_count() <= mappings; }));
}

}  // namespace

TEST_CASE("a peer is killed at seeded points", "[dying]") {
    at_seeded_points(kill_once);
}

TEST_CASE("a peer is stopped at seeded points", "[dying]") {
    at_seeded_points(stop_once);
}

}  // namespace rs::test
