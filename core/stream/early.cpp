#include "core/stream/early.hpp"

#include <bit>

#include "core/base/tuning.hpp"
#include "core/guest/fork.hpp"
#include "core/shm/search.hpp"
#include "core/socket/sharing.hpp"

namespace rs::stream {
namespace {

// Powers of two, so that the two ends' looks and thresholds fall together.
[[gnu::hot]] tuning::Traffic doubled(tuning::Traffic traffic) {
    return {std::bit_ceil(traffic.calls + 1),
            std::max(std::bit_ceil(traffic.bytes + 1), tuning::early_search.bytes)};
}

// The client's search is most likely to begin just after the threshold.
tuning::Traffic probe_after(tuning::Traffic traffic) {
    const std::uint64_t threshold = tuning::shm_threshold.calls;
    if (2 * traffic.calls < threshold) return doubled(traffic);
    const std::uint64_t beyond = traffic.calls - std::min(traffic.calls, threshold);
    return {threshold + std::max(2 * beyond, tuning::look_interval.calls), doubled(traffic).bytes};
}

}  // namespace

[[gnu::hot]] Early::Traffic Early::first_look(bool is_client) {
    if (is_client) return tuning::first_request;
    return shm::Links::any_warm() ? Traffic{1, 1} : tuning::first_probe;
}

[[gnu::hot]] bool Early::has_nothing_to_do(bool is_client, Traffic traffic) {
    return !is_client && !traffic.reaches(tuning::first_probe) && !shm::any_spare_requested();
}

[[gnu::hot]] Early::Traffic Early::look_after(Traffic traffic) {
    const auto multiple = [](std::uint64_t count, std::uint64_t interval) {
        return (count / interval + 1) * interval;
    };
    const Traffic twice = doubled(traffic);
    return {std::min(twice.calls, multiple(traffic.calls, tuning::look_interval.calls)),
            std::min(twice.bytes, multiple(traffic.bytes, tuning::look_interval.bytes))};
}

[[gnu::hot]] bool Early::expects_gain(const base::Address& server) {
    const Precedent& precedent = precedents()[Precedent::entry_for(server, true)];
    return precedent.expected() != Precedent::Length::none_pays;
}

[[gnu::hot]] void Early::place(const base::Address& server, bool as_client) {
    static constinit guest::PerProcess<std::array<Company, Precedent::entries>> companies;
    const std::size_t entry = Precedent::entry_for(server, as_client);
    precedent_ = &precedents()[entry];
    company_ = &companies.get()[entry];
    if (!company_->has_had_one && !company_->has_had_one.exchange(true) && precedent_->are_short())
        next_probe_ = tuning::search_payoff;
}

Early::Traffic Early::expect(Carrier& carrier, const base::Address& server) {
    place(server, true);
    // The first request is the slowest already, since it includes the connect.
    if (!precedent_->was_bulk()) return {2, tuning::early_search.bytes};
    request_spare(carrier, &server, {});
    return {1, 1};
}

const Endpoints& Early::endpoints_of(const Carrier& carrier) {
    if (!endpoints_.peer || endpoints_.fd != carrier.fd()) endpoints_ = carrier.endpoints();
    return endpoints_;
}

void Early::request_spare(Carrier& carrier, const base::Address* dialled, Traffic traffic) {
    // So many small messages pay for a spare, whatever others have done.
    if (stage_ == Stage::doubting_spares && traffic.calls >= tuning::shm_threshold.calls &&
        traffic.bytes < tuning::shm_threshold.bytes) {
        stage_ = Stage::fresh;
    }
    if (!shm::Links::any_warm() || stage_ == Stage::doubting_spares) return;
    if (!std::exchange(has_asked_, true) && !precedent_->allows_spare()) {
        stage_ = Stage::doubting_spares;
        return;
    }
    Endpoints endpoints = endpoints_of(carrier);
    if (dialled != nullptr) endpoints.peer = *dialled;
    if (traffic.bytes != 0) acknowledged_ = carrier.acknowledged();
    request_.post(endpoints);
    if (request_.posted()) patient_until_ = traffic + tuning::request_patience;
}

[[gnu::hot]] void Early::join(const Carrier& carrier) {
    joined_ = carrier.is_client();
    const auto server = joined_ ? base::Address::peer_of : base::Address::local_of;
    place(server(carrier.fd()), joined_);
    if (joined_) ++company_->open;
}

[[gnu::hot]] Early::Advice Early::look(Carrier& carrier, Traffic traffic) {
    if (precedent_ == nullptr) join(carrier);
    if (carrier.is_client()) {
        if (patient_until_.calls == 0) request_spare(carrier, nullptr, traffic);
        if (request_.is_answered()) {
            if (auto spare = request_.take_answer(endpoints_of(carrier)))
                return take(std::move(spare));
        }
        if (request_.posted() && !traffic.reaches(patient_until_))
            return {.spare = {}, .next_look = traffic + Traffic{1, 1}};
        request_.withdraw();
    } else if (shm::any_spare_requested()) {
        const Endpoints& endpoints = endpoints_of(carrier);
        acknowledged_ = carrier.acknowledged();
        if (auto spare = shm::answer_spare_request(endpoints)) return take(std::move(spare));
    }
    return consider_search(carrier, traffic);
}

Early::Advice Early::take(std::unique_ptr<Lane> spare) {
    stage_ = Stage::took_spare;
    return {.spare = std::move(spare)};
}

Early::Advice Early::search() {
    stage_ = Stage::searched;
    searching_ = true;
    ++company_->searching;
    return {.spare = {}, .search = true};
}

[[gnu::hot]] Early::Advice Early::consider_search(Carrier& carrier, Traffic traffic) {
    const bool is_client = carrier.is_client();
    const bool expects = is_client && (precedent_->expected() != Precedent::Length::none_pays ||
                                       company_->open >= tuning::least_pool);
    // A server leaves the start to its client, which knows more of what pays, unless it may be
    // sending so fast that it would have to wait for it.
    const Traffic threshold{is_client ? tuning::shm_threshold.calls : ~0ULL,
                            tuning::shm_threshold.bytes};
    const bool due = stage_ == Stage::fresh &&
                     traffic.reaches(expects ? tuning::early_search : threshold) &&
                     company_->searching < tuning::most_searches;
    const bool allowed = due && precedent_->allows_search();
    if (due && !allowed) stage_ = Stage::doubting;
    const bool probes = !is_client && traffic.reaches(next_probe_);
    const bool overdue = traffic.reaches(precedent_->latest_search());
    if (!allowed && !probes && !overdue) return {.spare = {}, .next_look = look_after(traffic)};

    const Endpoints& endpoints = endpoints_of(carrier);
    if (!endpoints.peer || !shm::peer_is_plainly_local(endpoints)) {
        stage_ = Stage::left_alone;
        return {.spare = {}, .next_look = tuning::shm_threshold};
    }
    if (allowed || overdue || (probes && shm::peer_is_searching(endpoints))) return search();
    if (probes) next_probe_ = probe_after(traffic);
    return {.spare = {}, .next_look = look_after(traffic)};
}

void Early::stop() {
    request_.withdraw();
    if (std::exchange(searching_, false)) --company_->searching;
}

[[gnu::hot]] void Early::conclude(Traffic by_tcp, std::optional<Traffic> by_lane,
                                  std::size_t footprint) {
    stop();
    if (std::exchange(joined_, false)) --company_->open;
    const Stage stage = std::exchange(stage_, Stage::concluded);
    if (precedent_ == nullptr || stage >= Stage::left_alone) return;
    const Traffic whole = by_tcp + by_lane.value_or(Traffic{});
    precedent_->record(whole);
    // Bytes that a close has resent were copied twice, which undoes the gain on as many others.
    // A new lane must also pay for its pages.
    const std::uint64_t cost =
        by_tcp.bytes + (stage == Stage::searched ? footprint * tuning::fresh_page_cost : 0);
    if (by_lane) by_lane->bytes -= std::min(by_lane->bytes, cost);
    if (stage == Stage::took_spare) precedent_->judge_spare(by_lane.value_or(Traffic{}));
    if (stage == Stage::searched) precedent_->judge_search(whole, by_lane);
}

void Early::forget() {
    request_.forget();
    std::construct_at(this);
}

}  // namespace rs::stream
