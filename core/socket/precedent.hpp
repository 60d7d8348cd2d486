#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "core/base/address.hpp"
#include "core/base/tuning.hpp"

namespace rs {

// What earlier connections to one destination, or from one listener, were like. It is only a
// guide: two that share an entry, or threads that race, cost speed and nothing else. A fresh one is
// all zeros.
class Precedent {
public:
    // Which kind of lane pays on a connection.
    enum class Length : std::uint8_t { none_pays, spare_pays, search_pays };

    static constexpr std::size_t entries = 251;

    static std::size_t entry_for(const base::Address& server, bool as_client) {
        const in6_addr host = server.as_v6();
        const std::uint32_t key = (host.s6_addr32[2] ^ host.s6_addr32[3]) * 31 + server.port() * 2;
        return (key + (as_client ? 1 : 0)) % entries;
    }
    static Length length_of(tuning::Traffic traffic) {
        if (traffic.reaches(tuning::search_payoff)) return Length::search_pays;
        return traffic.reaches(tuning::spare_payoff) ? Length::spare_pays : Length::none_pays;
    }

    // The shorter of the last two.
    [[nodiscard]] Length expected() const { return std::min(last_.load(), before_last_.load()); }
    // Whether the last one was long by its bytes, so that its first reply was a large part of it.
    [[nodiscard]] bool was_bulk() const { return was_bulk_; }
    // Whether many in a row have ended before a search could pay.
    [[nodiscard]] bool are_short() const { return short_run_ >= tuning::short_run; }
    void record(tuning::Traffic traffic) {
        const Length length = length_of(traffic);
        was_bulk_.store(traffic.bytes >= tuning::spare_payoff.bytes, std::memory_order_relaxed);
        if (last_ != length || before_last_ != length) before_last_ = last_.exchange(length);
        if (length == Length::search_pays) {
            short_run_ = 0;
        } else if (!are_short()) {
            ++short_run_;
        }
    }

    // Call each of these two once for a connection.
    bool allows_spare() { return spares_.allows(); }
    bool allows_search() {
        return (were_too_short_ && expected() == Length::search_pays) || searches_.allows();
    }
    // Where a connection that was refused searches after all: at twice the length of one whose lane
    // was wasted, since a lane that comes just before the end costs the most.
    [[nodiscard]] tuning::Traffic latest_search() const {
        return {tuning::latest_search.calls,
                std::max(tuning::latest_search.bytes, 2 * (std::uint64_t{wasted_mib_} << 20))};
    }
    // `by_lane` is the part of a connection's traffic that its lane has carried.
    void judge_spare(tuning::Traffic by_lane) {
        if (!by_lane.reaches(tuning::spare_payoff)) return spares_.wasted();
        spares_.paid();
        // Spares together pay for the search that left them behind. Among many processes, each pair
        // may meet too seldom for that.
        constexpr tuning::Traffic whole = tuning::search_payoff;
        const std::uint64_t percent = repaid_percent_ + std::max(100 * by_lane.calls / whole.calls,
                                                                 100 * by_lane.bytes / whole.bytes);
        repaid_percent_ = percent < 100 ? percent : 0;
        if (percent >= 100) searches_.paid();
    }
    void judge_search(tuning::Traffic whole, std::optional<tuning::Traffic> by_lane) {
        if (by_lane && by_lane->reaches(tuning::search_payoff)) return searches_.paid();
        were_too_short_ = by_lane && length_of(whole) != Length::search_pays;
        wasted_mib_ = by_lane ? std::min<std::uint64_t>(whole.bytes >> 20, UINT8_MAX) : 0;
        searches_.wasted();
    }

private:
    // Each try in a row that does not pay multiplies the number of connections that are refused.
    class Doubt {
    public:
        bool allows() {
            const std::uint8_t left = to_refuse_;
            // Others are not let through while this one's verdict is out.
            to_refuse_ = left != 0 ? left - 1 : refusals_.load();
            return left == 0;
        }
        void paid() { to_refuse_ = refusals_ = 0; }
        // The first is forgiven, since it may have left a spare that will pay.
        void wasted() {
            const std::uint8_t before = refusals_;
            to_refuse_ = before;
            refusals_ = std::clamp<int>(4 * before, 2, tuning::longest_doubt);
        }

    private:
        std::atomic<std::uint8_t> to_refuse_{0};
        std::atomic<std::uint8_t> refusals_{0};
    };

    std::atomic<std::uint8_t> short_run_{0};
    std::atomic<Length> last_{};
    std::atomic<Length> before_last_{};
    std::atomic<bool> was_bulk_{false};
    std::atomic<bool> were_too_short_{false};  // the connections whose searches were wasted
    std::atomic<std::uint8_t> wasted_mib_{0};  // the length of the last of those, if it had a lane
    std::atomic<std::uint8_t> repaid_percent_{0};
    Doubt spares_;
    Doubt searches_;
};

using Precedents = std::array<Precedent, Precedent::entries>;

}  // namespace rs
