// When a stream looks for a lane, and what it does with the answer.
#include "core/guest/spawn.hpp"
#include "core/shm/search.hpp"
#include "core/status/log.hpp"
#include "core/stream/stream.hpp"
#include "core/stream/tcp.hpp"
#include "core/verbs/api.hpp"

namespace rs::stream {
namespace {

using status::Reason;

// By then a connection has cost the kernel several times what the lane costs to set up.
constexpr Threshold::Limits shm_limits{200, 1 << 20};
constexpr Threshold::Limits rdma_limits{1000, 2 << 20};

constexpr base::Duration require_limit = std::chrono::seconds(5);

// Another search would end the same way.
bool is_final(Reason reason) {
    return reason == Reason::peer_remote || reason == Reason::peer_version ||
           reason == Reason::shut_down || reason == Reason::socket_option ||
           reason == Reason::unknown_history || reason == Reason::iwarp_not_asked ||
           reason == Reason::epoll_hidden;
}

}  // namespace

[[gnu::hot]] Threshold::Limits Stream::limits(bool by_shm) const {
    const Threshold::Limits usual = by_shm ? shm_limits : rdma_limits;
    if (policy().require) return {0, usual.bytes};
    if (!policy().promote_after) return usual;
    // The byte limit keeps its ratio to the call limit, but never falls below the usual one.
    const std::uint64_t calls = *policy().promote_after;
    return {calls, std::max(usual.bytes, usual.bytes / usual.calls * calls)};
}

[[gnu::hot]] void Stream::count_traffic(Direction /*direction*/, std::size_t bytes,
                                        const sockaddr* /*peer*/, socklen_t /*length*/) {
    if (bytes == 0 || BOOST_LIKELY(!threshold_.count(bytes))) return;
    const guest::Lock lock(mutex());
    consider_search();
}

void Stream::review_wait() {
    const guest::Lock lock(mutex());
    if (pinned_ == Reason::none && threshold_.reached() && tcp::has_connected(fd()))
        consider_search();
}

int Stream::review_call(Direction direction, int flags, bool ancillary) {
    if (direction == Direction::send && (flags & MSG_OOB) != 0) {
        leave(Reason::urgent_data);
    } else if (ancillary || (flags & (MSG_FASTOPEN | MSG_ZEROCOPY)) != 0) {
        leave(Reason::socket_option);
    }
    if (!reviews_every_call()) return 0;
    review_wait();
    return policy().require && !ever_promoted_ ? insist_on_lane(direction, flags) : 0;
}

// Under `require`, no byte passes before the connection has had a lane.
int Stream::insist_on_lane(Direction direction, int flags) {
    if (!managed() && !tcp::has_connected(fd())) return 0;
    if (direction == Direction::receive) {
        // The peer may take as long as it likes to speak. An EOF or an error needs no lane.
        const auto arrived = [this] {
            return !managed() || ever_promoted_ || (ready(POLLIN) & POLLIN) != 0 ? 0 : -EAGAIN;
        };
        if (const ssize_t result = block(direction, flags, arrived); result < 0)
            return static_cast<int>(result);
        if (!ever_promoted_ && tcp::unread(fd()) == 0 && !requirement_failed_) return 0;
    }
    const auto settled = [this] {
        const Promotion* promotion = refresh();
        return (promotion != nullptr ? promotion->sender.state() == Sender::State::kernel
                                     : promotion_.get() != nullptr)
                   ? -EAGAIN
                   : 0;
    };
    if (!requirement_failed_) block_until(base::now() + require_limit, settled);
    if (ever_promoted_) return 0;

    const guest::Lock lock(mutex());
    if (!requirement_failed_.exchange(true)) {
        Reason reason = status()->reason;
        if (reason == Reason::searching)
            reason = by_shm_ ? Reason::peer_silent : Reason::rdma_timeout;
        status::log_warning("a lane to %s is required, but %s",
                            base::Address::peer_of(fd()).text().data(), text_of(reason));
        pin(reason);
        begin_return(reason);
    }
    return -ECONNREFUSED;
}

void Stream::consider_search() {
    if (promotion_ || closed() || !threshold_.reached()) return;
    if (pinned_ != Reason::none || is_listener_) {
        threshold_.suspend();
        return;
    }
    if (!eager() && !guest::descriptor_table_is_ready()) return threshold_.retry_soon();
    const Reason refusal = start_search();
    if (refusal != Reason::none) return search_failed(refusal, true);
    threshold_.suspend();
    if (policy().require && !ever_promoted_) {
        // So that a receive can wait for bytes without taking them.
        if (watch_kernel() == 0) set_managed(true);
    } else {
        set_review_every_call(false);
    }
    report(status::Path::kernel, status::Path::kernel, Reason::searching);
}

Reason Stream::start_search() {
    if (const Reason obstacle = tcp::obstacle(fd()); obstacle != Reason::none) return obstacle;
    if (share().contested()) return Reason::shared_by_fork;
    const Endpoints endpoints{base::Address::local_of(fd()), base::Address::peer_of(fd()),
                              is_client_, policy()};
    if (!endpoints.local || !endpoints.peer) return Reason::shut_down;

    by_shm_ = policy().via_shm && shm::peer_is_local(endpoints);
    if (!by_shm_) {
        if (!policy().via_rdma) return Reason::peer_remote;
        if (const Reason absent = verbs::availability(); absent != Reason::none) return absent;
        if (threshold_.below(limits(false))) return Reason::below_threshold;
    }
    auto promotion = base::make_ref<Promotion>(*this, endpoints, by_shm_);
    if (!promotion) return Reason::no_memory;
    if (const int result = promotion->post(); result < 0) {
        return result == -EMFILE || result == -ENFILE ? Reason::no_descriptors : Reason::no_thread;
    }
    promotion_ = std::move(promotion);
    return Reason::none;
}

void Stream::search_failed(Reason reason, bool tried) {
    if (is_final(reason)) pinned_ = reason;
    const bool was_searching = static_cast<bool>(promotion_);
    if (was_searching) std::exchange(promotion_, {})->end();
    // The peer may simply not have made its first call yet.
    const bool insist = was_searching && policy().require && !ever_promoted_ &&
                        pinned_ == Reason::none &&
                        (reason == Reason::peer_silent || reason == Reason::rdma_refused);
    if (insist && start_search() == Reason::none) return;

    if (tried) {
        threshold_.back_off(limits(by_shm_));
    } else {
        threshold_.retry_soon();
    }
    if (!policy().require) set_review_every_call(false);
    become_unmanaged();
    report(status::Path::kernel, status::Path::kernel, reason);
    returning_ = false;
    wake();
}

bool Stream::serve(Promotion& promotion) {
    const guest::Lock lock(mutex());
    if (!is_current(promotion)) return false;
    if (std::exchange(promotion.asked_to_leave, false)) begin_return(pinned_);
    advance();
    return is_current(promotion) && !promotion.lane;
}

void Stream::attach(std::unique_ptr<Lane> lane) {
    Reason refusal = pinned_ != Reason::none ? pinned_.load() : tcp::obstacle(fd());
    if (refusal == Reason::none) refusal = share().claim(!lane->exact());
    if (refusal == Reason::none && watch_kernel() < 0) refusal = Reason::no_memory;
    if (refusal != Reason::none) {
        share().release();
        // The peer's end of it may have been used and ended already, which meets a requirement.
        if (refusal == Reason::shut_down) ever_promoted_ = true;
        return search_failed(refusal, true);
    }
    lane->attach(*promotion_);
    lane->set_buffers(tcp::buffer_size(fd(), SO_SNDBUF), tcp::buffer_size(fd(), SO_RCVBUF));
    promotion_->lane = std::move(lane);
    ever_promoted_ = true;
    set_review_every_call(false);
    set_managed(true);
    advance();
}

}  // namespace rs::stream
