// The RC connection and the RC lane on the double.
#include <infiniband/ib.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include <future>
#include <mutex>
#include <random>

#include "core/rc/acceptor.hpp"
#include "core/rc/dial.hpp"
#include "core/rc/search.hpp"
#include "tests/double/cases/rig.hpp"

namespace rs::test_double {
namespace {

using namespace std::chrono_literals;

enum class Outcome : std::uint8_t { complete, broken, wrong_bytes, stuck };

// What arrives from the service thread.
template <typename T>
class Slot {
public:
    void fill(std::unique_ptr<T> value) {
        const std::lock_guard lock(mutex_);
        value_ = std::move(value);
        filled_ = true;
    }
    [[nodiscard]] bool filled() const { return filled_; }
    std::unique_ptr<T> take() {
        const std::lock_guard lock(mutex_);
        return std::move(value_);
    }

private:
    std::mutex mutex_;
    std::unique_ptr<T> value_;
    std::atomic<bool> filled_{false};
};

template <typename T>
struct Ends {
    explicit operator bool() const { return a && b; }
    void attach() {
        if (a) a->attach(*bell_a);
        if (b) b->attach(*bell_b);
    }

    std::unique_ptr<Bell> bell_a = std::make_unique<Bell>();
    std::unique_ptr<Bell> bell_b = std::make_unique<Bell>();
    std::unique_ptr<T> a;
    std::unique_ptr<T> b;
};

sockaddr_storage stored(const base::Address& name) {
    sockaddr_storage storage{};
    std::memcpy(&storage, name.get(), name.length());
    return storage;
}

Ends<rc::Connection> connect(const sockaddr_storage& server, const rc::Sizes& sizes) {
    Ends<rc::Connection> ends;
    const auto dialled = std::make_shared<Slot<rc::Connection>>();
    const auto accepted = std::make_shared<Slot<rc::Connection>>();
    base::Ref<rc::Acceptor> acceptor;
    base::Ref<rc::Dial> dial;
    if (rc::bind(server, {}, acceptor) != 0) return ends;
    if (acceptor->listen(4, sizes, [accepted](auto end) { accepted->fill(std::move(end)); }) == 0 &&
        rc::dial(
            {.target = acceptor->local_address(), .sizes = sizes, .route = {}, .timeout = 10s},
            [dialled](auto end, int /*error*/) { dialled->fill(std::move(end)); }, dial) == 0) {
        eventually([&] { return dialled->filled(); });
        ends.a = dialled->take();
        if (ends.a) eventually([&] { return accepted->filled() || ends.a->poll().reset; });
    }
    acceptor->close();
    ends.b = accepted->take();
    ends.attach();
    return ends;
}

class Seeker final : public Search::Client {
public:
    explicit Seeker(bool is_client) {
        const base::Address client = address(far_a, 40000);
        const base::Address server = address(far_b, 80);
        endpoints_ = {is_client ? client : server, is_client ? server : client, is_client, {}};
        endpoints_.policy.require = true;
        start_.post();
    }
    void lane_found(std::unique_ptr<Lane> lane) override { end(std::move(lane)); }
    void lane_refused(status::Reason /*reason*/, bool /*tried*/) override { end(nullptr); }
    void give_up() { cancel_.post(); }

    Slot<Lane> found;

private:
    void end(std::unique_ptr<Lane> lane) {
        search_ = {};
        found.fill(std::move(lane));
    }

    Endpoints endpoints_;
    base::Ref<Search> search_;
    reactor::Task start_{
        *this, [this] { search_ = rc::start_search(endpoints_, base::Ref<Client>(this)); }};
    reactor::Task cancel_{*this, [this] {
                              if (!search_) return;
                              search_->cancel();
                              end(nullptr);
                          }};
};

Ends<Lane> meet(const Rig& rig) {
    const base::Ref<Seeker> client = base::make_ref<Seeker>(true);
    const base::Ref<Seeker> server = base::make_ref<Seeker>(false);
    eventually([&] {
        const int finished = int{client->found.filled()} + int{server->found.filled()};
        // After a failure, the other end would wait for seconds.
        if (finished == 1 && !rig.failed_call().empty()) {
            client->give_up();
            server->give_up();
        }
        return finished == 2;
    });
    Ends<Lane> ends;
    ends.a = client->found.take();
    ends.b = server->found.take();
    ends.attach();
    return ends;
}

bool start(rc::Connection& /*end*/) {
    return true;
}
bool start(Lane& end) {
    end.grant(0);
    if (!eventually([&] { return end.poll().grants != 0 || end.poll().gone; })) return false;
    end.commit(0);
    return true;
}
bool is_broken(rc::Connection& end) {
    return end.poll().reset;
}
bool is_broken(Lane& end) {
    return end.poll().gone || end.poll().corrupt;
}

// Sends and receives `total` bytes in seeded pieces, and sleeps only as a socket would.
template <typename End>
Outcome run(End& end, const Bell& bell, std::uint64_t seed, std::size_t total) {
    if (!start(end)) return Outcome::stuck;
    std::mt19937_64 random(seed);
    std::vector<std::byte> buffer(1 << 16);
    const iovec whole{buffer.data(), buffer.size()};
    const auto some = [&](std::size_t left) {
        return Cursor(&whole, std::min(left, 1 + random() % (std::size_t{1} << random() % 17)));
    };
    std::size_t sent = 0;
    std::size_t received = 0;
    for (bool armed = false; sent < total || received < total;) {
        const unsigned rings = bell.rings;
        if (armed) end.arm(POLLIN | POLLOUT);
        const bool broken = is_broken(end);
        Cursor in = some(total - received);
        const std::size_t got = end.read(in, ReadMode::consume, 0);
        for (std::size_t i = 0; i < got; ++i) {
            if (buffer[i] != pattern(seed ^ 1, received++)) return Outcome::wrong_bytes;
        }
        if (broken && got == 0) return Outcome::broken;
        Cursor out = some(end.writable() ? total - sent : 0);
        for (std::size_t i = 0; i < out.remaining(); ++i) buffer[i] = pattern(seed, sent + i);
        const std::size_t put = out.empty() ? 0 : end.write(out);
        sent += put;
        if (got + put == 0 && armed && !eventually([&] { return bell.rings != rings; })) {
            return Outcome::stuck;
        }
        armed = got + put == 0;
    }
    return Outcome::complete;
}

// The worse of the two ends' outcomes. An end that breaks is closed, as a socket would close it.
template <typename End>
Outcome duplex(Ends<End>& ends, std::uint64_t seed, std::size_t total) {
    const auto side = [total](std::unique_ptr<End>& end, const Bell& bell, std::uint64_t key) {
        const Outcome outcome = run(*end, bell, key, total);
        if (outcome != Outcome::complete) end.reset();
        return outcome;
    };
    auto other =
        std::async(std::launch::async, [&] { return side(ends.b, *ends.bell_b, 2 * seed + 1); });
    const Outcome own = side(ends.a, *ends.bell_a, 2 * seed);
    return std::max(own, other.get());
}

rc::Sizes sizes_for(std::uint64_t seed) {
    rc::Sizes sizes;
    if (seed % 5 == 1) sizes.send_queue = sizes.receive_queue = 16;
    if (seed % 5 == 2) sizes.send_bytes = sizes.receive_bytes = 4096;
    if (seed % 5 == 3) sizes.inline_bytes = 0;
    return sizes;
}

}  // namespace

TEST_CASE("a connection carries exact bytes under every schedule", "[rc][concurrent]") {
    const Link link = GENERATE(Link::roce, Link::iwarp, Link::infiniband);
    for (std::uint64_t seed = 0; seed < seeds(20); ++seed) {
        CAPTURE(link, seed);
        Rig rig(link, seed);
        {
            Ends ends = connect(stored(address(far_b)), sizes_for(seed));
            REQUIRE(ends);
            REQUIRE(duplex(ends, seed, 600'000) == Outcome::complete);
            ends.a.reset();
            REQUIRE(eventually([&] { return ends.b->poll().peer_disconnected; }));
        }
        CHECK(rig.counts().bytes >= 1'200'000);
        REQUIRE(rig.faults() == "");
    }
}

TEST_CASE("a lane carries exact bytes under every schedule", "[rc][concurrent]") {
    const Link link = GENERATE(Link::roce, Link::iwarp, Link::infiniband);
    for (std::uint64_t seed = 0; seed < seeds(12); ++seed) {
        CAPTURE(link, seed);
        Rig rig(link, seed);
        {
            Ends ends = meet(rig);
            REQUIRE(ends);
            REQUIRE(duplex(ends, seed, 600'000) == Outcome::complete);
            ends.a.reset();
            REQUIRE(eventually([&] { return ends.b->poll().gone; }));
        }
        CHECK(rig.counts().bytes >= 1'200'000);
        REQUIRE(rig.faults() == "");
    }
}

TEST_CASE("a window that its sender keeps filling grows to 4 MiB", "[rc]") {
    constexpr std::size_t wanted = 4 << 20;
    const Link link = GENERATE(Link::roce, Link::iwarp);
    Rig rig(link, 0);
    {
        Ends ends = connect(stored(address(far_b)), {});
        REQUIRE(ends);
        CHECK(ends.b->counters().largest_window == 128 << 10);
        std::vector<std::byte> buffer(wanted);
        const iovec whole{buffer.data(), buffer.size()};
        std::size_t most_unread = 0;
        for (int lap = 0; lap < 64 && most_unread <= wanted / 2; ++lap) {
            REQUIRE(eventually([&] {
                ends.a->poll();
                ends.b->poll();
                Cursor out(&whole, wanted);
                return ends.a->write(out) == 0 && ends.a->backlog() == 0 && ends.b->readable() != 0;
            }));
            Cursor in(&whole, wanted);
            most_unread = std::max(most_unread, ends.b->read(in, ReadMode::consume, 0));
        }
        CHECK(ends.b->counters().largest_window == wanted);
        CHECK(most_unread > wanted / 2);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a connection is made to a GID on InfiniBand", "[rc]") {
    Rig rig(Link::infiniband, 0);
    {
        sockaddr_ib name{};
        name.sib_family = AF_IB;
        const ibv_gid gid = rig.gid(1);
        std::memcpy(&name.sib_addr, &gid, sizeof gid);
        name.sib_sid = htobe64(RDMA_IB_IP_PS_TCP);
        name.sib_sid_mask = htobe64(RDMA_IB_IP_PS_MASK);
        sockaddr_storage server{};
        std::memcpy(&server, &name, sizeof name);
        Ends ends = connect(server, {});
        REQUIRE(ends);
        CHECK(duplex(ends, 0, 100'000) == Outcome::complete);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a stream leaks nothing and never hangs, whichever verbs call fails", "[rc]") {
    const Link link = GENERATE(Link::roce, Link::iwarp);
    const bool as_lane = GENERATE(false, true);
    for (std::uint64_t nth = 1;; ++nth) {
        Rig rig(link, 4 * nth);
        rig.fail_call(nth);
        const auto use = [nth](auto ends) {
            return ends ? duplex(ends, nth, 100'000) : Outcome::broken;
        };
        const Outcome outcome = as_lane ? use(meet(rig)) : use(connect(stored(address(far_b)), {}));
        CAPTURE(link, as_lane, nth, rig.failed_call());
        REQUIRE(outcome <= Outcome::broken);
        REQUIRE(rig.faults() == "");
        if (!rig.failed_call().empty()) continue;
        CHECK((nth > 20 && outcome == Outcome::complete));
        break;
    }
}

TEST_CASE("a stream works or is refused under any limit on pinned memory", "[rc]") {
    bool refused = false;
    bool worked = false;
    for (std::size_t limit = 4096; limit <= 1 << 20; limit *= 2) {
        CAPTURE(limit);
        Rig rig(Link::roce, 0);
        rig.limit_pinned_memory(limit);
        {
            Ends ends = connect(stored(address(far_b)), {});
            (ends ? worked : refused) = true;
            REQUIRE((!ends || duplex(ends, 0, 1'000'000) == Outcome::complete));
        }
        REQUIRE(rig.faults() == "");
    }
    CHECK((refused && worked));
}

TEST_CASE("both ends of a lane learn of a lost card or cable", "[rc][concurrent]") {
    const Link link = GENERATE(Link::roce, Link::iwarp);
    for (std::uint64_t seed = 0; seed < seeds(8); ++seed) {
        CAPTURE(link, seed);
        Rig rig(link, seed);
        {
            Ends ends = meet(rig);
            REQUIRE(ends);
            const std::jthread fault([&] {
                eventually([&] { return rig.counts().bytes > 30'000 * (seed + 1); });
                seed % 2 == 0 ? rig.remove_card(seed / 2 % 2) : rig.set_cable(0, false);
            });
            REQUIRE(duplex(ends, seed, std::size_t{1} << 40) == Outcome::broken);
        }
        REQUIRE(rig.faults() == "");
    }
}

TEST_CASE("a forked child makes connections with none of its parent's objects", "[rc]") {
    Rig rig(Link::infiniband, 0);
    {
        Ends ends = connect(stored(address(far_b)), {});
        REQUIRE(ends);
        CHECK(in_child([&rig] {
            Ends own = connect(stored(address(far_b)), {});
            return own && duplex(own, 1, 100'000) == Outcome::complete && rig.violations().empty();
        }));
        CHECK(duplex(ends, 0, 100'000) == Outcome::complete);
    }
    CHECK(rig.faults() == "");
}

}  // namespace rs::test_double
