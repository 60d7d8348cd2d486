// What the cases on the double share.
#pragma once

#include <arpa/inet.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <thread>

#include "core/base/address.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/resident.hpp"
#include "core/reactor/service.hpp"
#include "core/socket/lane.hpp"
#include "tests/double/fabric.hpp"
#include "tests/unit/catch.hpp"

namespace rs::test_double {

// Loopback addresses, so that kernel sockets can have them too.
inline constexpr const char* host_a = "127.0.0.2";
inline constexpr const char* host_b = "127.0.0.3";
// The same cards' other addresses, for code that treats loopback specially.
inline constexpr const char* far_a = "192.0.2.2";
inline constexpr const char* far_b = "192.0.2.3";

inline base::Address address(const char* host, std::uint16_t port = 0) {
    sockaddr_in name{AF_INET, htons(port), {inet_addr(host)}, {}};
    return {reinterpret_cast<sockaddr*>(&name), sizeof name};
}

// RSTEST_SEEDS asks for a longer run.
inline std::uint64_t seeds(std::uint64_t usual) {
    const char* text = std::getenv("RSTEST_SEEDS");
    return text != nullptr ? std::strtoull(text, nullptr, 10) : usual;
}

template <typename Condition>
bool eventually(Condition condition) {
    for (const base::Time deadline = base::now() + std::chrono::seconds(20); !condition();) {
        if (base::now() > deadline) return false;
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return true;
}

// Whether `body` returns true in a forked child. The parent runs `meanwhile`.
template <typename Body>
bool in_child(
    Body body, const std::function<void()>& meanwhile = [] {}) {
    guest::before_fork();
    const pid_t child = fork();
    if (child == 0) {
        guest::after_fork_in_child();
        alarm(60);
        _exit(body() ? 0 : 1);
    }
    guest::after_fork_in_parent();
    meanwhile();
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
}

// Two cards, whose limits depend on the seed.
class Rig : public Fabric {
public:
    Rig(Link link, std::uint64_t seed) : Fabric(seed) {
        constexpr std::uint32_t inline_limits[] = {0, 16, 220};
        constexpr int depths[] = {4096, 64, 32, 500};
        for (const auto& [host, far] : {std::pair{host_a, far_a}, std::pair{host_b, far_b}}) {
            add_card({.link = link,
                      .addresses = {host, far},
                      .max_inline = inline_limits[seed % 3],
                      .max_queue_depth = depths[seed % 4]});
        }
    }

    // Two cards that differ only in their addresses, but that the second may have another MTU.
    explicit Rig(CardSpec spec, std::optional<ibv_mtu> second_mtu = {}) : Fabric(0) {
        spec.addresses = {host_a, far_a};
        add_card(spec);
        spec.addresses = {host_b, far_b};
        spec.mtu = second_mtu.value_or(spec.mtu);
        add_card(spec);
    }

    // Once everything has been closed: the rules that were broken, and whatever is left.
    std::string faults() {
        const bool clean = eventually([this] {
            guest::settle_residents(guest::Resident::Occasion::vacate);
            return live_objects().empty();
        });
        const bool stopped =
            clean && reactor::Dismissal().await(base::now() + std::chrono::seconds(20));
        return violations() + live_objects() + (stopped ? "" : " and the service thread runs");
    }
};

// Counts calls, so that a test can sleep as a program would and notice a lost wake-up.
class Bell final : public Listener {
public:
    void notify(std::uint32_t /*events*/) override { ++rings; }
    void wake() override { ++rings; }
    void attention() override { ++rings; }

    std::atomic<unsigned> rings{0};
};

// The byte at `offset` of a stream or datagram.
inline std::byte pattern(std::uint64_t key, std::uint64_t offset) {
    return static_cast<std::byte>(((offset + key * 0x10001) * 0x9e3779b97f4a7c15ULL) >> 56);
}

}  // namespace rs::test_double
