#include "core/stream/promoter.hpp"

#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/headroom.hpp"
#include "core/guest/heirs.hpp"
#include "core/guest/mapping.hpp"
#include "core/rc/search.hpp"
#include "core/reactor/cpu_quota.hpp"
#include "core/shm/mirror.hpp"
#include "core/shm/search.hpp"
#include "core/stream/notice.hpp"
#include "core/verbs/api.hpp"

namespace rs::stream {
namespace {

using status::Reason;

template <shm::Place place>
base::Ref<Search> start_shm_search(const Endpoints& endpoints, base::Ref<Search::Client> client) {
    return shm::start_search(endpoints, place, std::move(client));
}

// In order of preference.
enum : std::uint8_t { here, directory, rdma };
constexpr Finder finders[] = {
    {tuning::shm_threshold, &config::Policy::via_shm,
     [](const Endpoints& endpoints) {
         return shm::peer_is_local(endpoints) ? Reason::none : Reason::peer_remote;
     },
     start_shm_search<shm::Place::here>, resume_exactly, Reason::peer_silent, false, true},
    {tuning::shm_threshold, &config::Policy::via_shm,
     [](const Endpoints& /*endpoints*/) {
         return shm::has_directory() ? Reason::none : Reason::peer_remote;
     },
     start_shm_search<shm::Place::directory>, resume_exactly, Reason::peer_silent, false, true},
    {tuning::rdma_threshold, &config::Policy::via_rdma,
     [](const Endpoints& /*endpoints*/) { return verbs::availability(); }, rc::start_search,
     resume_by_record, Reason::rdma_timeout, true, false},
};

// Another search would end the same way.
bool is_final(Reason reason) {
    return reason == Reason::peer_remote || reason == Reason::peer_version ||
           reason == Reason::shut_down || reason == Reason::socket_option ||
           reason == Reason::unknown_history || reason == Reason::iwarp_not_asked ||
           reason == Reason::epoll_hidden || reason == Reason::uncounted_bytes;
}

}  // namespace

[[gnu::hot]] Threshold::Limits Promoter::limits(const config::Policy& policy) const {
    const Threshold::Limits usual = finders[policy.via_shm ? finder_ : +rdma].threshold;
    if (policy.require) return {0, usual.bytes};
    if (!policy.promote_after) return usual;
    // The byte limit keeps its ratio to the call limit, but never falls below the usual one.
    const std::uint64_t calls = *policy.promote_after;
    return {calls, std::max(usual.bytes, usual.bytes / usual.calls * calls)};
}

[[gnu::hot]] void Promoter::restart(const config::Policy& policy) {
    threshold_.restart(limits(policy));
}

void Promoter::back_off(const config::Policy& policy, Reason reason) {
    if (is_final(reason) && !(reason == Reason::peer_remote && may_be_redirected_)) pin(reason);
    threshold_.back_off(limits(policy));
    // Only its server knows, and can be found just after that has begun to search.
    if (may_be_redirected_) threshold_.look_also_at_doublings_of(tuning::redirect_probe);
}

Reason Promoter::choose_finder(const Endpoints& endpoints) {
    // A peer that the directory has not brought may be on another host, so the two take turns.
    const bool is_rdmas_turn =
        finder_ == directory && endpoints.policy.via_rdma &&
        (is_eager(endpoints.policy) || traffic().reaches(tuning::rdma_threshold)) &&
        finders[rdma].refusal(endpoints) == Reason::none;
    Reason refusal = Reason::peer_remote;
    for (const std::uint8_t index : {here, directory, rdma}) {
        const Finder& finder = finders[index];
        if (!(endpoints.policy.*finder.allowed) || (index == directory && is_rdmas_turn)) continue;
        finder_ = index;
        if (refusal = finder.refusal(endpoints); refusal == Reason::none) break;
    }
    return refusal;
}

Reason Promoter::start(Owner& owner, Carrier& carrier, base::Ref<Lookup>& lookup, bool early,
                       base::Time lent_since) {
    Socket& socket = carrier.socket();
    if (const Reason obstacle = carrier.obstacle(); obstacle != Reason::none) return obstacle;
    if (socket.share().contested() && !socket.policy().require) return Reason::shared_by_fork;
    const Endpoints endpoints = carrier.endpoints();
    if (!endpoints.local || !endpoints.peer) return Reason::shut_down;

    const Reason refusal = choose_finder(endpoints);
    may_be_redirected_ = finder_ != here && endpoints.is_client && socket.policy().via_shm &&
                         carrier.original_destination(endpoints.peer.family());
    if (refusal != Reason::none) return refusal;
    if (!early && !traffic().reaches(limits(socket.policy()))) return Reason::below_threshold;
    if (!guest::can_spare_memory(tuning::idle_lane_size)) return Reason::no_memory;
    if (!guest::can_spare_thread()) return Reason::no_thread;

    auto started = base::make_ref<Lookup>(owner, carrier, finders[finder_], endpoints);
    if (!started) return Reason::no_memory;
    if (const int result = started->start(lent_since); result < 0)
        return result == -EMFILE || result == -ENFILE ? Reason::no_descriptors : Reason::no_thread;
    lookup = std::move(started);
    may_be_redirected_ = false;
    threshold_.suspend();
    // A later one follows others that were in vain, and is not worth holding up the sender.
    if (finders[finder_].is_quick && !traffic().reaches(tuning::search_payoff))
        look_at({~0ULL, traffic().bytes + tuning::search_head_start});
    return Reason::none;
}

Lookup::Lookup(Owner& owner, Carrier& carrier, const Finder& finder, const Endpoints& endpoints)
    : owner_(&owner),
      socket_(&carrier.socket()),
      carrier_(carrier),
      finder_(finder),
      endpoints_(endpoints) {}

int Lookup::start(base::Time lent_since) {
    lent_since_ = lent_since;
    const int fd = carrier_.fd();
    acknowledged_ = carrier_.acknowledged();
    endpoints_.marking = base::Marking::of(fd, endpoints_.peer.family());
    int reuses = 1;
    if (finder_.shares_port && endpoints_.is_client)
        sys::get_option(fd, SOL_SOCKET, SO_REUSEADDR, reuses);
    set_reuse_ = reuses == 0 && sys::set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1) == 0;
    const int result = task_.post();
    if (result < 0) finish();
    return result;
}

void Lookup::cancel() {
    if (finish() != nullptr) task_.post();
}

Owner* Lookup::finish() {
    if (std::exchange(set_reuse_, false))
        sys::set_option(carrier_.fd(), SOL_SOCKET, SO_REUSEADDR, 0);
    if (holds_writes()) hold_.cancel();
    return owner_.exchange(nullptr);
}

// Without the socket's lock, which a long call holds for most of its time.
void Lookup::serve() {
    notice_.cancel();
    if (search_) return std::exchange(search_, {})->cancel();
    if (owner_ == nullptr) return;
    // A parent that has accepted it and forked is about to close it.
    if (socket_->share().contested()) {
        if (base::now() >= patient_until_) return lane_refused(Reason::shared_by_fork, true);
        task_.post_after(tuning::first_retry);
        return;
    }
    if (!guest::can_spare_mappings()) return lane_refused(Reason::no_mappings, true);
    if (lent_since_ != base::never && guest::heirs_may_hold(endpoints_.inode, lent_since_))
        return lane_refused(Reason::exec, true);
    tcp::read_settings();
    reactor::review_cpu_quota();
    search_ = finder_.search(endpoints_, base::Ref<Search::Client>(this));
    if (!search_) return lane_refused(Reason::no_memory, true);
    if (&finder_ == &finders[here]) notice_.post_after(notice_delay_);
}

void Lookup::read_notice() {
    shm::Mirror mirror;
    shm::find_mirror(endpoints_.apparent(), endpoints_.peer, shm::Effort::quick, mirror);
    if (!mirror.options) return;
    const Reason declined = notice::declined_with(notice::code_in(*mirror.options, mirror.domain));
    unanswered_ = declined != Reason::none ? declined : finder_.when_unanswered;
}

// The connection may end, and the notice with it, long before the search would.
void Lookup::watch_for_notice() {
    if (!search_) return;
    read_notice();
    if (unanswered_ == finder_.when_unanswered)
        notice_.post_after(notice_delay_ *= tuning::back_off);
}

void Lookup::hold_writes() {
    if (hold_.post_after(tuning::search_hold) == 0) hold_began_ = base::now();
}

void Lookup::review_hold() {
    const guest::Lock lock(socket_->mutex());
    if (owner_ == nullptr) return;
    // The reader may have caught up a moment ago, and be about to answer.
    const bool was_worth_it = std::exchange(worth_a_wait_, search_ && search_->is_worth_a_wait());
    if ((worth_a_wait_ || was_worth_it) && base::now() < hold_began_ + tuning::longest_hold) {
        hold_.post_after(tuning::search_hold / 2);
        return;
    }
    hold_began_ = base::never;
    owner_.load()->hold_ended();
}

void Lookup::lane_found(std::unique_ptr<Lane> lane) {
    search_ = {};
    notice_.cancel();
    const guest::Lock lock(socket_->mutex());
    Owner* owner = finish();
    if (owner == nullptr) return;
    std::unique_ptr<Resume> resume = finder_.resume(std::move(lane), carrier_);
    resume ? owner->found(std::move(resume), acknowledged_)
           : owner->not_found(Reason::no_memory, true);
}

void Lookup::lane_refused(Reason reason, bool tried) {
    search_ = {};
    notice_.cancel();
    if (reason == Reason::peer_silent && &finder_ == &finders[here]) {
        read_notice();
        reason = unanswered_;
    }
    const guest::Lock lock(socket_->mutex());
    if (Owner* owner = finish()) owner->not_found(reason, tried);
}

}  // namespace rs::stream
