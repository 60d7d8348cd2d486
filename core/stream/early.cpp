#include "core/stream/early.hpp"

#include <bit>

#include "core/shm/search.hpp"
#include "core/stream/tuning.hpp"

namespace rs::stream {

[[gnu::hot]] Early::Traffic Early::first_look(bool is_client) {
    if (is_client) return tuning::first_request;
    return shm::Links::any_warm() ? Traffic{1, 1} : tuning::first_probe;
}

bool Early::has_nothing_to_do(bool is_client, Traffic traffic) {
    return !is_client && !traffic.reaches(tuning::first_probe) && !shm::any_spare_requested();
}

// Powers of two, so that the two ends' looks and thresholds fall together.
Early::Traffic Early::doubled(Traffic traffic) {
    return {std::bit_ceil(traffic.calls + 1),
            std::max(std::bit_ceil(traffic.bytes + 1), tuning::early_search.bytes)};
}

[[gnu::hot]] bool Early::expects_gain(const base::Address& server) {
    return Precedent::of(server, true).expected() != Precedent::Length::none_pays;
}

void Early::request_spare(Carrier& carrier, const base::Address& server) {
    stage_ = Stage::requested;
    precedent_ = &Precedent::of(server, true);
    if (!shm::Links::any_warm()) return;
    Endpoints endpoints = carrier.endpoints();
    endpoints.peer = server;
    if (carrier.socket().kernel_bytes() != 0) acknowledged_ = carrier.written().acknowledged;
    request_.post(endpoints);
}

Early::Advice Early::look(Carrier& carrier, Traffic traffic) {
    if (carrier.is_client()) {
        if (stage_ == Stage::fresh) request_spare(carrier, base::Address::peer_of(carrier.fd()));
        if (request_.is_answered()) return take(request_.take_answer(carrier.endpoints()));
    } else if (shm::any_spare_requested()) {
        const Endpoints endpoints = carrier.endpoints();
        precedent_ = &Precedent::of(endpoints.local, false);
        acknowledged_ = carrier.written().acknowledged;
        shm::SpareOutcome outcome = shm::answer_spare_request(endpoints);
        if (outcome.lane || outcome.peer_has_none) return take(std::move(outcome));
    }
    Advice advice = consider_search(carrier, traffic);
    if (request_.posted()) advice.next_look = {traffic.calls + 1, traffic.bytes + 1};
    return advice;
}

Early::Advice Early::take(shm::SpareOutcome outcome) {
    if (!outcome.lane) return search();
    stage_ = Stage::took_spare;
    return {.spare = std::move(outcome.lane)};
}

Early::Advice Early::search() {
    request_.withdraw();
    stage_ = Stage::searched;
    return {.spare = {}, .search = true};
}

Early::Advice Early::consider_search(Carrier& carrier, Traffic traffic) {
    const bool is_client = carrier.is_client();
    const bool expects = is_client && precedent_->expected() != Precedent::Length::none_pays;
    const bool due = stage_ != Stage::doubting &&
                     traffic.reaches(expects ? tuning::early_search : tuning::shm_threshold);
    const bool probes = traffic.reaches(is_client ? tuning::shm_threshold : tuning::first_probe) &&
                        !request_.posted();
    if (!due && !probes) return {.spare = {}, .next_look = doubled(traffic)};

    request_.withdraw();
    const Endpoints endpoints = carrier.endpoints();
    if (!endpoints.peer || !shm::peer_is_plainly_local(endpoints)) {
        stage_ = Stage::left_alone;
        return {.spare = {}, .next_look = tuning::shm_threshold};
    }
    if (!is_client) precedent_ = &Precedent::of(endpoints.local, false);
    if (due && precedent_->allows_search()) return search();
    if (due) stage_ = Stage::doubting;
    const Traffic last{tuning::shm_threshold.calls * tuning::doubt,
                       tuning::shm_threshold.bytes * tuning::doubt};
    if (traffic.reaches(last) || (probes && shm::peer_is_searching(endpoints))) return search();
    return {.spare = {}, .next_look = doubled(traffic)};
}

void Early::conclude(Traffic traffic, bool had_lane) {
    request_.withdraw();
    const Stage stage = std::exchange(stage_, Stage::concluded);
    if (precedent_ == nullptr || stage >= Stage::left_alone) return;
    const Precedent::Length length = Precedent::length_of(traffic);
    precedent_->record(length);
    // One that only left a spare behind has paid once that is used.
    if (stage == Stage::took_spare || (had_lane && length == Precedent::Length::search_pays)) {
        precedent_->search_paid();
    } else if (stage == Stage::searched) {
        precedent_->search_was_wasted();
    }
}

void Early::forget() {
    request_.forget();
    stage_ = Stage::fresh;
}

}  // namespace rs::stream
