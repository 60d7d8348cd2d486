// Lanes under a limit on pinned memory. One process has both ends, so each limit is for two hosts.
#include "tests/double/cases/ends.hpp"

namespace rs::test_double {
namespace {

const CardSpec mlx5_like{.max_inline = 220, .mtu = IBV_MTU_4096};

// Moves what it can of `size` bytes, and returns how many have been read.
std::size_t pump(Lane& from, Lane& to, std::size_t size) {
    std::vector<std::byte> buffer(size);
    const iovec whole{buffer.data(), size};
    Cursor out(&whole, size);
    Cursor in(&whole, size);
    from.poll();
    from.write(out);
    to.poll();
    return to.read(in, ReadMode::consume, 0);
}

bool relays(Lane& from, Lane& to) {
    std::byte buffer[512]{};
    const iovec whole{buffer, sizeof buffer};
    Cursor out(&whole, sizeof buffer);
    Cursor in(&whole, sizeof buffer);
    while (!in.empty() && !from.poll().gone && !to.poll().gone) {
        from.write(out);
        to.read(in, ReadMode::consume, 0);
    }
    return in.empty();
}

bool open_both(Ends<Lane>& ends) {
    if (!ends) return false;
    ends.b->grant(0);
    if (!start(*ends.a)) return false;
    if (!eventually([&] { return ends.b->poll().grants != 0; })) return false;
    ends.b->commit(0);
    return true;
}

bool gives_up(Ends<Lane>& ends) {
    return ends && (ends.a->poll().shortage == status::Reason::no_pinned_memory ||
                    ends.b->poll().shortage == status::Reason::no_pinned_memory);
}

}  // namespace

TEST_CASE("8 MiB hold more than 150 busy lanes, by a card's accounting", "[rc][memory]") {
    Rig rig(mlx5_like);
    rig.limit_pinned_memory(2 * (8 << 20));
    {
        std::vector<Ends<Lane>> all;
        while (all.size() < 180) {
            REQUIRE(open_both(all.emplace_back(meet(rig))));
            // Enough for it to grow if it may.
            Ends<Lane>& ends = all.back();
            for (int i = 0; i < 20; ++i)
                REQUIRE((relays(*ends.a, *ends.b) && relays(*ends.b, *ends.a)));
        }
        CHECK(std::none_of(all.begin(), all.end(), gives_up));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("native connections take shallower queues before they are refused", "[rc][memory]") {
    Rig rig(mlx5_like);
    rig.limit_pinned_memory(2 * (8 << 20));
    {
        std::vector<Ends<rc::Connection>> all;
        while (all.size() < 100) REQUIRE(all.emplace_back(connect(stored(address(far_b)), {})));
        CHECK(all.front().a->sizes().send_queue == 384);
        CHECK(duplex(all.back(), 0, 300'000) == Outcome::complete);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("queues that cannot be pinned give both ends the true reason", "[rc][memory]") {
    // The server dials, so its queues come first.
    const bool server_fits = GENERATE(false, true);
    Rig rig(mlx5_like);
    rig.limit_pinned_memory((server_fits ? 40 : 16) << 10);
    const base::Ref<Seeker> client = base::make_ref<Seeker>(true);
    const base::Ref<Seeker> server = base::make_ref<Seeker>(false);
    REQUIRE(eventually([&] { return server->found.filled() && client->found.filled(); }));
    CHECK((server_fits ? client : server)->reason == status::Reason::no_pinned_memory);
    CHECK(peers_reason((server_fits ? server : client)->reason) ==
          status::Reason::no_pinned_memory);
    CHECK(rig.faults() == "");
}

TEST_CASE("with 64 KiB pages, 8 MiB still hold 24 busy lanes", "[rc][memory]") {
    Rig rig(mlx5_like);
    rig.limit_pinned_memory(2 * (8 << 20), 64 << 10);
    {
        // Each end pins a page for its buffers, and one for each kind of queue.
        std::vector<Ends<Lane>> all;
        while (all.size() < 24) {
            Ends<Lane>& ends = all.emplace_back(meet(rig));
            REQUIRE(open_both(ends));
            for (int i = 0; i < 20; ++i)
                REQUIRE((relays(*ends.a, *ends.b) && relays(*ends.b, *ends.a)));
        }
        CHECK(rig.pinned_bytes() >= all.size() * 2 * 3 * (64 << 10));
        CHECK(std::none_of(all.begin(), all.end(), gives_up));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a reader that pauses does not end a lane that cannot grow", "[rc][memory]") {
    Rig rig(mlx5_like);
    rig.limit_pinned_memory(1 << 20);
    {
        Ends ends = meet(rig);
        REQUIRE(open_both(ends));
        std::vector<std::byte> buffer(8 << 20);
        const iovec whole{buffer.data(), buffer.size()};
        Cursor out(&whole, buffer.size());
        // Three of the lane's reviews.
        for (int i = 0; i < 16; ++i, std::this_thread::sleep_for(100ms)) ends.a->write(out);
        CHECK((!out.empty() && !ends.a->poll().gone && !gives_up(ends)));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a lane that is too cramped for its traffic is returned, and stays away",
          "[rc][memory]") {
    Rig rig(mlx5_like);
    rig.limit_pinned_memory(64 << 10);
    {
        Ends ends = meet(rig, 42000);
        REQUIRE(open_both(ends));
        REQUIRE(eventually([&] { return pump(*ends.a, *ends.b, 65536), gives_up(ends); }));
        CHECK_FALSE(ends.a->poll().gone);
    }
    CHECK(rig.faults() == "");
    const base::Ref<Seeker> again = base::make_ref<Seeker>(false, 42000);
    const base::Ref<Seeker> client = base::make_ref<Seeker>(true, 42000);
    REQUIRE(eventually([&] { return again->found.filled() && client->found.filled(); }));
    CHECK(again->reason == status::Reason::no_pinned_memory);
    CHECK(client->reason == status::Reason::no_pinned_memory);
    rig.limit_pinned_memory(8 << 20);
    CHECK(meet(rig, 42000));
    CHECK(rig.faults() == "");
}

TEST_CASE("idle lanes give way to a busy one", "[rc][memory]") {
    const bool has_lane = GENERATE(false, true);
    Rig rig(mlx5_like);
    {
        std::vector<Ends<Lane>> idle;
        while (idle.size() < 8) idle.push_back(meet(rig));
        Ends<Lane> busy;
        if (has_lane) REQUIRE(open_both(busy = meet(rig)));
        std::this_thread::sleep_for(2500ms);
        rig.limit_pinned_memory(rig.pinned_bytes());
        {
            // As their streams would.
            const std::jthread returns([&idle](const std::stop_token& stop) {
                for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
                    for (Ends<Lane>& ends : idle) {
                        if (gives_up(ends)) ends.a.reset(), ends.b.reset();
                    }
                }
            });
            if (has_lane) {
                // Its first window is smaller than this.
                CHECK(eventually([&] { return pump(*busy.a, *busy.b, 65536) > 4096; }));
            } else {
                CHECK(meet(rig));
            }
        }
        CHECK_FALSE(idle.front());
    }
    CHECK(rig.faults() == "");
}

}  // namespace rs::test_double
