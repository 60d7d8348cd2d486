// The RC connection and the RC lane on the double.
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>

#include "tests/double/cases/ends.hpp"

namespace rs::test_double {
namespace {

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
        // Two smaller windows together can hold more than half.
        const auto grown = [&] {
            return most_unread > wanted / 2 && ends.b->counters().largest_window == wanted;
        };
        for (int lap = 0; lap < 64 && !grown(); ++lap) {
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
