// What cards and their fabrics do, and soft devices on one wire do not.
#include "core/verbs/queue_pair.hpp"
#include "tests/double/cases/ends.hpp"

namespace rs::test_double {
namespace {

std::size_t write_some(auto& end, std::size_t size) {
    std::vector<std::byte> buffer(size);
    const iovec whole{buffer.data(), size};
    Cursor data(&whole, size);
    return end.write(data);
}

}  // namespace

TEST_CASE("ports with different MTUs agree on the smaller", "[rc][cards]") {
    const bool dialler_is_larger = GENERATE(true, false);
    Rig rig({.mtu = dialler_is_larger ? IBV_MTU_4096 : IBV_MTU_1024},
            dialler_is_larger ? IBV_MTU_1024 : IBV_MTU_4096);
    {
        Ends native = connect(stored(address(far_b)), {});
        Ends lane = meet(rig);
        REQUIRE((native && lane));
        CHECK(duplex(native, 0, 200'000) == Outcome::complete);
        CHECK(duplex(lane, 0, 200'000) == Outcome::complete);
    }
    CHECK(rig.counts().queue_pairs == 4);
    CHECK(rig.faults() == "");
}

TEST_CASE("a route's MTU is kept to from the first dial", "[rc][cards]") {
    Rig rig({.mtu = IBV_MTU_4096});
    rig.limit_packets(600, true);
    {
        Ends ends = connect(stored(address(far_b)), {});
        REQUIRE(ends);
        CHECK(duplex(ends, 0, 200'000) == Outcome::complete);
    }
    CHECK(rig.faults() == "");
}

// In a child, because the process remembers the path.
TEST_CASE("a path that loses full packets is used with small ones, or not at all", "[rc][cards]") {
    Rig rig({.mtu = IBV_MTU_4096});
    CHECK(in_child([&] {
        rig.limit_packets(1024);
        Ends lane = meet(rig);
        return lane && duplex(lane, 0, 200'000) == Outcome::complete && rig.violations().empty();
    }));
    CHECK(in_child([&] {
        rig.limit_packets(512);
        const base::Ref<Seeker> client = base::make_ref<Seeker>(true);
        const base::Ref<Seeker> server = base::make_ref<Seeker>(false);
        return eventually([&] {
                   return client->reason == status::Reason::lane_failed ||
                          server->reason == status::Reason::lane_failed;
               }) &&
               !client->found.take() && !server->found.take();
    }));
    CHECK(in_child([&] {
        rig.limit_packets(1024);
        const Ends first = connect(stored(address(far_b)), {});
        Ends second = connect(stored(address(far_b)), {});
        return !first.a && !first.b && second && duplex(second, 0, 200'000) == Outcome::complete;
    }));
}

TEST_CASE("a handshake outlives the loss of any one of its messages", "[rc][cards]") {
    // The knock, its answer, the request, the reply and the last word.
    const std::uint64_t nth = GENERATE(1, 2, 3, 4, 5);
    Rig rig(Link::roce, 0);
    {
        const base::Ref<Seeker> client = base::make_ref<Seeker>(true);
        REQUIRE(eventually([&] { return rig.live_objects().find("id=") != std::string::npos; }));
        rig.lose_cm_message(nth);
        const base::Ref<Seeker> server = base::make_ref<Seeker>(false);
        REQUIRE(eventually([&] { return server->found.filled(); }));
        const std::unique_ptr<Lane> dialled = server->found.take();
        REQUIRE(dialled);
        dialled->grant(0);
        REQUIRE(eventually([&] { return client->found.filled(); }));
        CHECK(client->found.take());
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a client without the library costs its server no queue pair", "[rc][cards]") {
    const Link link = GENERATE(Link::roce, Link::infiniband);
    Rig rig(link, 0);
    const base::Ref<Seeker> server = base::make_ref<Seeker>(false);
    REQUIRE(eventually([&] { return rig.counts().requests >= 4; }));
    server->give_up();
    if (link == Link::infiniband) CHECK(rig.counts().route_queries == 1);
    CHECK(rig.counts().queue_pairs == 0);
    CHECK(rig.faults() == "");
}

TEST_CASE("on iWARP, a refused dial keeps its queue pair for the next", "[rc][cards]") {
    Rig rig(Link::iwarp, 0);
    const std::uint16_t port = fresh_port();
    const base::Ref<Seeker> server = base::make_ref<Seeker>(false, port);
    REQUIRE(eventually([&] { return rig.counts().requests >= 4; }));
    CHECK(rig.counts().queue_pairs == 1);
    SECTION("and a late client gets it") {
        const base::Ref<Seeker> client = base::make_ref<Seeker>(true, port);
        REQUIRE(eventually([&] { return server->found.filled() && client->found.filled(); }));
        Ends<Lane> lane;
        lane.a = client->found.take();
        lane.b = server->found.take();
        lane.attach();
        REQUIRE(lane);
        CHECK(duplex(lane, 0, 200'000) == Outcome::complete);
        CHECK(rig.counts().queue_pairs == 2);
    }
    SECTION("until the search is cancelled") {
        server->give_up();
    }
    SECTION("and later searches make none until the client listens") {
        REQUIRE(eventually([&] { return server->reason == status::Reason::rdma_refused; }));
        for (const std::uint16_t other : {port, fresh_port()}) {
            const base::Ref<Seeker> later = base::make_ref<Seeker>(false, other);
            REQUIRE(eventually([&] { return later->reason == status::Reason::rdma_refused; }));
        }
        CHECK(rig.counts().queue_pairs == 1);
        CHECK(meet(rig, port));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a socket's traffic class marks its lane's packets", "[rc][cards]") {
    const std::uint8_t traffic_class = GENERATE(0, 104);
    Rig rig(Link::roce, 0);
    {
        Ends ends = meet(rig, fresh_port(), traffic_class);
        REQUIRE((ends && duplex(ends, 0, 10'000) == Outcome::complete));
    }
    CHECK(rig.faults() == "");
    CHECK(rig.counts().marked_bytes == (traffic_class != 0 ? rig.counts().bytes : 0));
}

TEST_CASE("a socket's priority is its lane's, on RoCE", "[rc][cards]") {
    const Link link = GENERATE(Link::roce, Link::infiniband);
    const int priority = GENERATE(3, 100);
    Rig rig(link, 0);
    {
        Ends ends = meet(rig, fresh_port(), 0, priority);
        REQUIRE((ends && duplex(ends, 0, 10'000) == Outcome::complete));
    }
    CHECK(rig.faults() == "");
    const int level = link == Link::roce && priority == 3 ? 3 : 0;
    CHECK(rig.counts().bytes_by_level[level] == rig.counts().bytes);
}

TEST_CASE("under TCP_NODELAY each write is posted at once", "[rc][cards]") {
    const bool no_delay = GENERATE(true, false);
    Rig rig(Link::roce, 0);
    {
        Ends ends = connect(stored(address(far_b)), {});
        REQUIRE(ends);
        ends.a->set_no_delay(no_delay);
        rig.pause(true);
        const std::uint64_t before = ends.a->counters().doorbells;
        for (int i = 0; i < 20; ++i) REQUIRE(write_some(*ends.a, 8) == 8);
        CHECK((ends.a->counters().doorbells - before >= 20) == no_delay);
        rig.pause(false);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a queue that is deeper than the card can make is cut until it fits", "[rc][cards]") {
    Rig rig({.max_queue_depth = 32768, .most_sends = 8192});
    {
        rc::Sizes sizes;
        sizes.send_queue = 30000;
        Ends ends = connect(stored(address(far_b)), sizes);
        REQUIRE(ends);
        CHECK(ends.a->sizes().send_queue == 7500);
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("connections share no completion queue or vector", "[rc][cards]") {
    Rig rig(Link::roce, 0);
    {
        std::vector<Ends<rc::Connection>> all;
        while (all.size() < 8) all.push_back(connect(stored(address(far_b)), {}));
        CHECK(rig.live_objects().find("cq=16 qp=16") != std::string::npos);
        CHECK(rig.counts().vectors == 0xf);
    }
    CHECK(rig.faults() == "");
}

// In a child, because the variable is read once.
TEST_CASE("under MLX5_SINGLE_THREADED all queue pairs have one lock", "[rc][cards]") {
    struct Idle final : verbs::Consumer {
        void on_completion(const ibv_wc& /*completion*/) override {}
        void after_completions() override {}
        void on_failure() override {}
    };
    const auto lock_is_shared = [] {
        Idle idle;
        const verbs::QueuePair first(idle);
        const verbs::QueuePair second(idle);
        return &first.mutex() == &second.mutex();
    };
    Rig rig(Link::roce, 0);
    CHECK_FALSE(lock_is_shared());
    CHECK(in_child([&] {
        setenv("MLX5_SINGLE_THREADED", "1", 1);
        Ends lane = meet(rig);
        return lock_is_shared() && lane && duplex(lane, 0, 200'000) == Outcome::complete;
    }));
}

TEST_CASE("a native listener outlives a bond's failover", "[rc][cards]") {
    Rig rig(Link::roce, 0);
    {
        base::Ref<rc::Acceptor> acceptor;
        REQUIRE(rc::bind(stored(address(far_b)), {}, acceptor) == 0);
        REQUIRE(acceptor->listen(4, {}, [](auto /*end*/) {}) == 0);
        rig.fail_over(1);
        CHECK(eventually([&] {
            const auto dialled = std::make_shared<Slot<rc::Connection>>();
            base::Ref<rc::Dial> dial;
            rc::dial(
                {.target = acceptor->local_address(), .sizes = {}, .route = {}, .timeout = 10s},
                [dialled](auto end, int /*error*/) { dialled->fill(std::move(end)); }, dial);
            return eventually([&] { return dialled->filled(); }) && dialled->take() != nullptr;
        }));
        acceptor->close();
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a lane's listener outlives a bond's failover", "[rc][cards]") {
    Rig rig(Link::roce, 0);
    {
        const std::uint16_t port = fresh_port();
        const base::Ref<Seeker> client = base::make_ref<Seeker>(true, port);
        REQUIRE(eventually([&] { return rig.live_objects().find("id=") != std::string::npos; }));
        std::this_thread::sleep_for(20ms);
        rig.fail_over(0);
        const base::Ref<Seeker> server = base::make_ref<Seeker>(false, port);
        REQUIRE(eventually([&] { return server->found.filled() && client->found.filled(); }));
        CHECK((server->found.take() && client->found.take()));
    }
    CHECK(rig.faults() == "");
}

TEST_CASE("a stream that ends by exec is whole only if its writer has said so", "[rc]") {
    const bool exec_fails = GENERATE(false, true);
    Rig rig(GENERATE(Link::roce, Link::iwarp), 0);
    {
        Ends ends = connect(stored(address(far_b)), {});
        REQUIRE(ends);
        ends.a->set_parting(true);
        REQUIRE(eventually([&] { return !ends.a->parting_unheard(); }));
        if (exec_fails) {
            ends.a->set_parting(false);
            REQUIRE(write_some(*ends.a, 1) == 1);
            REQUIRE(eventually([&] { return ends.b->readable() == 1; }));
        }
        CHECK_FALSE(ends.b->poll().peer_shut_down);
        ends.a->abort();
        REQUIRE(eventually([&] { return ends.b->poll().peer_shut_down || ends.b->poll().reset; }));
        CHECK(ends.b->poll().reset == exec_fails);
    }
    CHECK(rig.faults() == "");
}

}  // namespace rs::test_double
