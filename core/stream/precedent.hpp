#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "core/base/address.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/fork.hpp"

namespace rs::stream {

// What earlier connections to one destination, or from one listener, were like. It is only a
// guide: two that share an entry, or threads that race, cost speed and nothing else.
class Precedent {
public:
    // Which kind of lane pays on a connection.
    enum class Length : std::uint8_t { none_pays, spare_pays, search_pays };

    static Precedent& of(const base::Address& server, bool as_client) {
        static constinit guest::PerProcess<std::array<Precedent, 251>> tables;
        auto& table = tables.get();
        const in6_addr host = server.as_v6();
        const std::uint32_t key = (host.s6_addr32[2] ^ host.s6_addr32[3]) * 31 + server.port() * 2;
        return table[(key + (as_client ? 1 : 0)) % std::size(table)];
    }
    static Length length_of(tuning::Traffic traffic) {
        if (traffic.reaches(tuning::search_payoff)) return Length::search_pays;
        return traffic.reaches(tuning::spare_payoff) ? Length::spare_pays : Length::none_pays;
    }

    // The shorter of the last two.
    [[nodiscard]] Length expected() const { return std::min(last_.load(), before_last_.load()); }
    // Whether the last one had few calls, so that its first was a large part of it.
    [[nodiscard]] bool had_few_calls() const { return had_few_calls_; }
    void record(tuning::Traffic traffic) {
        const Length length = length_of(traffic);
        had_few_calls_.store(traffic.calls < tuning::spare_payoff.calls, std::memory_order_relaxed);
        if (last_ != length || before_last_ != length) before_last_ = last_.exchange(length);
    }
    // Many that are open at once, and have all had some traffic, are a pool, and will last too.
    void join() { ++open_; }
    void leave() { --open_; }
    [[nodiscard]] bool promises_gain() const {
        return expected() != Length::none_pays || open_ >= tuning::least_pool;
    }

    // Call once for a connection. Each search in a row that did not pay multiplies the number of
    // connections that are refused.
    bool allows_search() {
        if (peer_answers_ && expected() == Length::search_pays) return true;
        const std::uint8_t left = to_refuse_;
        if (left != 0) to_refuse_ = left - 1;
        return left == 0;
    }
    void search_paid() { to_refuse_ = next_refusals_ = 0; }
    void search_was_wasted(bool peer_answered) {
        peer_answers_ = peer_answered;
        const std::uint8_t refusals = next_refusals_;
        to_refuse_ = refusals;
        next_refusals_ = std::clamp<int>(4 * refusals, 2, tuning::longest_doubt);
    }

    [[nodiscard]] bool has_room_for_search() const { return searches_ < tuning::most_searches; }
    void search_began() { ++searches_; }
    void search_ended() { --searches_; }

private:
    std::atomic<std::uint32_t> open_{0};
    std::atomic<std::uint16_t> searches_{0};
    std::atomic<Length> last_{};
    std::atomic<Length> before_last_{};
    std::atomic<bool> had_few_calls_{false};
    std::atomic<bool> peer_answers_{false};
    std::atomic<std::uint8_t> to_refuse_{0};
    std::atomic<std::uint8_t> next_refusals_{0};
};

}  // namespace rs::stream
