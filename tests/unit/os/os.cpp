#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "core/base/address.hpp"
#include "core/guest/fd.hpp"
#include "core/guest/heap.hpp"
#include "core/guest/resident.hpp"
#include "core/guest/signals.hpp"
#include "core/reactor/service.hpp"
#include "core/reactor/sleeper.hpp"
#include "core/stream/threshold.hpp"
#include "tests/unit/catch.hpp"

namespace {

using namespace rs;
using namespace std::chrono_literals;

// Wakes a sleeper from the inbox.
struct Relay final : base::RefCounted {
    guest::Fd event;
    guest::Mutex mutex;
    reactor::Sleeper* sleeper = nullptr;
    std::uint64_t heard = 0;
    reactor::Watch watch{*this, [this](std::uint32_t) {
                             std::uint64_t count = 0;
                             if (read(event.get(), &count, sizeof count) < 0) return;
                             const guest::Lock lock(mutex);
                             heard += count;
                             if (sleeper != nullptr) sleeper->wake();
                         }};

    void await(std::uint64_t count, bool at_bells) {
        const guest::Critical critical;
        reactor::Sleeper own;
        for (;;) {
            own.prepare();
            {
                const guest::Lock lock(mutex);
                sleeper = heard < count ? &own : nullptr;
                if (sleeper == nullptr) return;
            }
            pollfd spare[reactor::Sleeper::spare_entries];
            if (at_bells) {
                own.sleep_for_bell();
            } else {
                own.sleep(spare, 0, base::never, nullptr);
            }
        }
    }
};

struct Timers final : base::RefCounted {
    guest::Mutex mutex;
    std::string order;
    reactor::Task a{*this, [this] { note('a'); }};
    reactor::Task b{*this, [this] { note('b'); }};
    reactor::Task c{*this, [this] { note('c'); }};
    reactor::Task passenger{*this, [this] { note('p'); }, reactor::Task::Kind::passenger};

    void note(char name) {
        const guest::Lock lock(mutex);
        order += name;
    }
};

volatile sig_atomic_t handled = 0;

}  // namespace

TEST_CASE("a handler waits until the last lock is released", "[os]") {
    struct sigaction action {};
    action.sa_handler = [](int) { handled = handled + 1; };
    action.sa_flags = GENERATE(0, SA_NODEFER, static_cast<int>(SA_RESETHAND));
    handled = 0;
    REQUIRE(guest::change_signal_action(sigaction, SIGUSR2, &action, nullptr) == 0);
    struct sigaction seen {};
    guest::change_signal_action(sigaction, SIGUSR2, nullptr, &seen);
    CHECK(seen.sa_handler == action.sa_handler);
    {
        guest::Mutex mutex;
        const guest::Lock lock(mutex);
        raise(SIGUSR2);
        CHECK(handled == 0);
        CHECK(guest::interrupted());
    }
    CHECK(handled == 1);
    CHECK_FALSE(guest::interrupted());
    signal(SIGUSR2, SIG_DFL);
}

TEST_CASE("an internal descriptor leaves the lowest number free, and can move", "[os]") {
    const int lowest = dup(0);
    close(lowest);
    guest::Fd fd;
    REQUIRE(fd.open([] { return eventfd(7, 0); }) == 0);
    const int first = fd.get();
    CHECK(fcntl(lowest, F_GETFD) == -1);
    CHECK(fcntl(first, F_GETFD) == FD_CLOEXEC);
    REQUIRE(guest::move_internal(first) == 0);
    CHECK_FALSE(guest::is_internal(first));
    CHECK(guest::is_internal(fd.get()));
    eventfd_t value = 0;
    eventfd_read(fd.get(), &value);
    CHECK(value == 7);
}

TEST_CASE("tasks run in order of time, and then the service thread ends", "[os][concurrent]") {
    const auto timers = base::make_ref<Timers>();
    const base::Time start = base::now() + 200ms;
    REQUIRE(timers->a.post_at(start + 2ms) == 0);
    REQUIRE(timers->b.post_at(start + 1h) == 0);
    REQUIRE(timers->b.post_at(start) == 0);
    REQUIRE(timers->c.post_at(start + 1h) == 0);
    timers->c.cancel();
    guest::settle_residents(guest::Resident::Occasion::vacate);
    REQUIRE(reactor::Dismissal().await(base::now() + 30s));
    const guest::Lock lock(timers->mutex);
    CHECK(timers->order == "ba");
}

TEST_CASE("a passenger runs only while the service thread has other work", "[os]") {
    const auto timers = base::make_ref<Timers>();
    const auto order_at_rest = [&timers] {
        REQUIRE(reactor::Dismissal().await(base::now() + 30s));
        const guest::Lock lock(timers->mutex);
        return timers->order;
    };
    guest::settle_residents(guest::Resident::Occasion::vacate);
    REQUIRE(order_at_rest().empty());
    REQUIRE(timers->passenger.post() == 0);
    CHECK(order_at_rest().empty());
    REQUIRE(timers->a.post_after(1ms) == 0);
    CHECK(order_at_rest() == "pa");
    REQUIRE(timers->passenger.post_after(1h) == 0);
    REQUIRE(timers->b.post() == 0);
    CHECK(order_at_rest() == "pab");
    timers->passenger.cancel();
}

TEST_CASE("no wake-up is lost between sleepers that share the inbox", "[os][concurrent]") {
    constexpr std::uint64_t rounds = 2000;
    const auto queue = GENERATE(reactor::Watch::Queue::inbox, reactor::Watch::Queue::bell);
    const int sleepers_at_bells = GENERATE(0, 1, 2);
    CAPTURE(queue, sleepers_at_bells);
    const base::Ref<Relay> relays[] = {base::make_ref<Relay>(), base::make_ref<Relay>()};
    for (const auto& relay : relays) {
        REQUIRE(relay->event.open([] { return eventfd(0, EFD_NONBLOCK); }) == 0);
        REQUIRE(relay->watch.start(relay->event.get(), EPOLLIN, queue) == 0);
    }
    std::thread other([&] {
        for (std::uint64_t round = 1; round <= rounds; ++round) {
            relays[1]->await(round, sleepers_at_bells > 0);
            eventfd_write(relays[0]->event.get(), 1);
        }
    });
    for (std::uint64_t round = 1; round <= rounds; ++round) {
        eventfd_write(relays[1]->event.get(), 1);
        relays[0]->await(round, sleepers_at_bells > 1);
    }
    other.join();
    for (const auto& relay : relays) {
        relay->watch.stop();
        CHECK(relay->heard == rounds);
    }
}

TEST_CASE("threads get separate, aligned blocks from the heap", "[os][concurrent]") {
    std::atomic<bool> intact{true};
    const auto churn = [&](int mark) {
        for (std::size_t size = 1; size < 3 << 20; size += size / 3 + 1) {
            const std::size_t alignment = std::size_t{16} << size % 4;
            auto* block = static_cast<unsigned char*>(guest::allocate(size, alignment));
            std::memset(block, mark, size);
            std::this_thread::yield();
            if (reinterpret_cast<std::uintptr_t>(block) % alignment != 0 || block[0] != mark ||
                block[size - 1] != mark) {
                intact = false;
            }
            guest::deallocate(block);
        }
    };
    std::thread other(churn, 1);
    churn(2);
    other.join();
    CHECK(intact);
}

TEST_CASE("a v4-mapped address equals its IPv4 form, and is shown as each socket would", "[os]") {
    const sockaddr_in v4{AF_INET, htons(80), {htonl(INADDR_LOOPBACK)}, {}};
    const base::Address plain(reinterpret_cast<const sockaddr*>(&v4), sizeof v4);
    sockaddr_in6 v6{};
    socklen_t length = sizeof v6;
    plain.copy_out(AF_INET6, reinterpret_cast<sockaddr*>(&v6), &length);
    CHECK(IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr));
    const base::Address mapped(reinterpret_cast<const sockaddr*>(&v6), length);
    CHECK(mapped == plain);
    CHECK(std::string(mapped.text().data()) == "127.0.0.1:80");
}

TEST_CASE("a refused search is tried again each time the traffic doubles", "[os]") {
    constexpr stream::Threshold::Limits first{200, 1 << 20};
    stream::Threshold threshold;
    threshold.restart(first);
    std::vector<int> attempts;
    for (int call = 1; call <= 1000; ++call) {
        if (!threshold.count(1)) continue;
        attempts.push_back(call);
        threshold.back_off(first);
    }
    CHECK(attempts == std::vector{200, 400, 800});
    CHECK(threshold.count(1 << 20));
}
