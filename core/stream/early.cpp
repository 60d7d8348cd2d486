#include "core/stream/early.hpp"

#include <bit>

#include "core/base/tuning.hpp"
#include "core/shm/search.hpp"

namespace rs::stream {
namespace {

// Powers of two, so that the two ends' looks and thresholds fall together.
tuning::Traffic doubled(tuning::Traffic traffic) {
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

bool Early::has_nothing_to_do(bool is_client, Traffic traffic) {
    return !is_client && !traffic.reaches(tuning::first_probe) && !shm::any_spare_requested();
}

Early::Traffic Early::look_after(Traffic traffic) {
    const auto multiple = [](std::uint64_t count, std::uint64_t interval) {
        return (count / interval + 1) * interval;
    };
    const Traffic twice = doubled(traffic);
    return {std::min(twice.calls, multiple(traffic.calls, tuning::look_interval.calls)),
            std::min(twice.bytes, multiple(traffic.bytes, tuning::look_interval.bytes))};
}

[[gnu::hot]] bool Early::expects_gain(const base::Address& server) {
    return Precedent::of(server, true).expected() != Precedent::Length::none_pays;
}

Early::Traffic Early::expect(Carrier& carrier, const base::Address& server) {
    precedent_ = &Precedent::of(server, true);
    // The first request is the slowest already, since it includes the connect.
    if (!precedent_->had_few_calls()) return {2, tuning::early_search.bytes};
    request_spare(carrier, server, {});
    return {1, 1};
}

void Early::request_spare(Carrier& carrier, const base::Address& server, Traffic traffic) {
    if (precedent_ == nullptr) {
        precedent_ = &Precedent::of(server, true);
        precedent_->join();
        joined_ = true;
    }
    if (!shm::Links::any_warm()) return;
    Endpoints endpoints = carrier.endpoints();
    endpoints.peer = server;
    if (traffic.bytes != 0) acknowledged_ = carrier.written().acknowledged;
    request_.post(endpoints);
    if (request_.posted()) patient_until_ = traffic + tuning::request_patience;
}

Early::Advice Early::look(Carrier& carrier, Traffic traffic) {
    if (carrier.is_client()) {
        if (patient_until_.calls == 0 && (precedent_ == nullptr || shm::Links::any_warm()))
            request_spare(carrier, base::Address::peer_of(carrier.fd()), traffic);
        if (request_.is_answered()) {
            if (auto spare = request_.take_answer(carrier.endpoints()))
                return take(std::move(spare));
        }
        if (request_.posted() && !traffic.reaches(patient_until_))
            return {.spare = {}, .next_look = traffic + Traffic{1, 1}};
        request_.withdraw();
    } else if (shm::any_spare_requested()) {
        const Endpoints endpoints = carrier.endpoints();
        precedent_ = &Precedent::of(endpoints.local, false);
        acknowledged_ = carrier.written().acknowledged;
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
    precedent_->search_began();
    return {.spare = {}, .search = true};
}

Early::Advice Early::consider_search(Carrier& carrier, Traffic traffic) {
    const bool is_client = carrier.is_client();
    const bool expects = is_client && precedent_->promises_gain();
    // A server leaves the start to its client, which knows more of what pays, unless it may be
    // sending so fast that it would have to wait for it.
    const Traffic threshold{is_client ? tuning::shm_threshold.calls : ~0ULL,
                            tuning::shm_threshold.bytes};
    const bool due =
        stage_ != Stage::doubting && traffic.reaches(expects ? tuning::early_search : threshold);
    const bool probes =
        traffic.reaches(next_probe_) && (is_client ? traffic.bytes >= tuning::shm_threshold.bytes
                                                   : traffic.reaches(tuning::first_probe));
    const Traffic last{tuning::shm_threshold.calls * tuning::doubt,
                       tuning::shm_threshold.bytes * tuning::doubt};
    if (!due && !probes && !traffic.reaches(last))
        return {.spare = {}, .next_look = look_after(traffic)};

    const Endpoints endpoints = carrier.endpoints();
    if (!endpoints.peer || !shm::peer_is_plainly_local(endpoints)) {
        stage_ = Stage::left_alone;
        return {.spare = {}, .next_look = tuning::shm_threshold};
    }
    if (!is_client) precedent_ = &Precedent::of(endpoints.local, false);
    if (due && precedent_->has_room_for_search()) {
        if (precedent_->allows_search()) return search();
        stage_ = Stage::doubting;
    }
    if (traffic.reaches(last) || (probes && shm::peer_is_searching(endpoints))) return search();
    if (probes) next_probe_ = probe_after(traffic);
    return {.spare = {}, .next_look = look_after(traffic)};
}

void Early::stop() {
    request_.withdraw();
    if (std::exchange(searching_, false)) precedent_->search_ended();
}

void Early::conclude(Traffic traffic, bool had_lane) {
    stop();
    if (std::exchange(joined_, false)) precedent_->leave();
    const Stage stage = std::exchange(stage_, Stage::concluded);
    if (precedent_ == nullptr || stage >= Stage::left_alone) return;
    const Precedent::Length length = Precedent::length_of(traffic);
    precedent_->record(traffic);
    // One that only left a spare behind has paid once that is used.
    if (stage == Stage::took_spare || (had_lane && length == Precedent::Length::search_pays)) {
        precedent_->search_paid();
    } else if (stage == Stage::searched) {
        precedent_->search_was_wasted(had_lane);
    }
}

void Early::forget() {
    request_.forget();
    std::construct_at(this);
}

}  // namespace rs::stream
