// Two ends of the protocol under seeded schedules, on a wire that reads each source late, while
// their buffers grow and shrink.
#include <deque>
#include <random>

#include "tests/unit/catch.hpp"
#include "tests/unit/rc/end.hpp"

namespace rs::rc::test {
namespace {

char byte_at(std::uint64_t offset) {
    return static_cast<char>(offset * 131 + (offset >> 8));
}

// REQUIRE is too slow for every step.
void insist(bool condition, const char* what) {
    if (!condition) FAIL(what);
}

struct Host : End {
    using End::End;

    void post() {
        for (const Action& action : actions()) wire.push_back(action);
        const SendQueue& queue = protocol.queue();
        insist(queue.posted() - queue.completed() <= send_queue, "the send queue overflows");
    }

    void deliver_to(Host& peer) {
        if (wire.empty()) return;
        const Action action = wire.front();
        wire.pop_front();
        if (action.source.size != 0) {
            std::byte* target = peer.reach(action.address, action.key, action.source.size);
            insist(target != nullptr, "a write misses the peer's memory");
            std::memcpy(target, action.source.data, action.source.size);
        }
        if (action.message) peer.arrived.push_back(action.message->word());
        // Poster::spare_receives, less those that wait to be posted again.
        insist(peer.arrived.size() <= peer.hello.credits + 12U, "a message finds no receive");
        if (action.signalled) completions.push_back(action.id);
    }

    void take_message() {
        if (arrived.empty()) return;
        insist(receive(arrived.front()), "a message is refused");
        arrived.pop_front();
        if (++taken % 8 == 0 || protocol.needs_repost()) protocol.on_reposted();
    }

    void take_completion() {
        if (completions.empty()) return;
        protocol.on_completed(completions.front());
        completions.pop_front();
    }

    void write_some(std::size_t size) {
        std::string bytes(size, '\0');
        for (std::size_t i = 0; i < size; ++i) bytes[i] = byte_at(written + i);
        written += write(bytes);
    }

    void read_some(std::size_t size) {
        for (const char byte : read(size)) insist(byte == byte_at(checked++), "a byte is wrong");
    }

    std::deque<Action> wire;
    std::deque<std::uint32_t> arrived;
    std::deque<std::uint64_t> completions;
    std::uint64_t taken = 0;
    std::uint64_t written = 0;
    std::uint64_t checked = 0;
};

void random_step(Host& host, Host& peer, std::mt19937& random) {
    const std::size_t size = 1 + random() % (random() % 8 == 0 ? 1500 : 40);
    const unsigned choice = random() % 200;
    if (choice < 30) {
        host.write_some(size);
    } else if (choice < 60) {
        host.read_some(2 * size);
    } else if (choice < 110) {
        host.deliver_to(peer);
    } else if (choice < 160) {
        host.take_message();
    } else if (choice < 194) {
        host.take_completion();
    } else if (choice < 197) {
        host.protocol.shrink_window();
    } else if (choice == 197) {
        host.protocol.set_window(host.allocate(256U << random() % 5));
    } else if (choice == 198) {
        const std::size_t least = std::bit_ceil(host.protocol.ring().used());
        host.protocol.set_ring(host.allocate(std::max<std::size_t>(least, 256U << random() % 5)));
    } else {
        host.protocol.report();
    }
    host.post();
}

}  // namespace

TEST_CASE("every byte arrives once and in order, whatever the schedule", "[rc]") {
    for (unsigned seed = 0; seed < 60; ++seed) {
        CAPTURE(seed);
        const bool stock = seed % 3 == 0;
        const Shape shape{.iwarp = seed % 2 == 0,
                          .soft_device = seed % 4 < 2,
                          .lane = seed % 3 == 1,
                          .credits = 32};
        Host hosts[] = {Host(shape), Host(shape)};
        for (unsigned side = 0; side < 2; ++side) {
            Hello peer = hosts[1 - side].hello;
            if (stock) peer.extension = 0;
            REQUIRE(hosts[side].protocol.start(peer));
            if (!shape.lane) continue;
            hosts[side].protocol.grant(0);
            hosts[side].protocol.commit(seed);
        }
        std::mt19937 random(seed);
        for (int step = 0; step < 10000; ++step) {
            const unsigned side = random() % 2;
            random_step(hosts[side], hosts[1 - side], random);
        }
        // With no further write, and no timer.
        for (unsigned step = 0; step < 4000; ++step) {
            Host& host = hosts[step % 2];
            host.deliver_to(hosts[1 - step % 2]);
            host.take_message();
            host.take_completion();
            host.read_some(512);
            host.post();
        }
        for (unsigned side = 0; side < 2; ++side) {
            CHECK(hosts[side].written > 10000);
            CHECK(hosts[side].written == hosts[1 - side].checked);
            CHECK(hosts[side].wire.empty());
            CHECK(hosts[side].write("x") == 1);
        }
    }
}

}  // namespace rs::rc::test
