// What the service thread does for a link: reports, probes, growing and shrinking.
//
// The tick runs while there is traffic, or something to wait for. Then the link is silent.
#include "core/guest/fork.hpp"
#include "core/rc/flushing.hpp"
#include "core/rc/link.hpp"

namespace rs::rc {
namespace {

constexpr auto tick_period = std::chrono::milliseconds(500);
constexpr auto last_word_time = std::chrono::milliseconds(50);
constexpr unsigned ticks_to_shrink = 2;
constexpr unsigned ticks_to_orphan = 120;
// The first gives idle lanes time to make way.
constexpr unsigned cramped_ticks_to_return = 2;
// Between what an idle lane pins on a soft device and on a card.
constexpr std::size_t pinned_by_idle_lane = 16384;

// Those whose tick has stopped, longest ago first. Some have woken since. The service thread's.
constinit guest::PerProcess<base::List<Link, Link>> idle_lanes;

}  // namespace

void Link::keep_ticking() {
    if (BOOST_LIKELY(ticking_) || phase_ == Phase::ended) return;
    ticking_ = true;
    idle_ticks_ = 0;
    tick_.post_after(tick_period);
}

bool Link::give_way(std::size_t bytes) {
    std::size_t freed = 0;
    while (freed < bytes && !idle_lanes->empty()) {
        Link& lane = *idle_lanes->pop_front();
        const guest::Lock lock(lane.mutex());
        if (lane.ticking_ || lane.closed_ || std::exchange(lane.gives_up_, true)) continue;
        lane.announce();
        freed += pinned_by_idle_lane;
    }
    return freed != 0;
}

void Link::on_tick() {
    bool stuck = false;
    for (;;) {
        verbs::Memory unused;
        const guest::Lock lock(mutex());
        if (phase_ == Phase::ended) return;
        unused = buffers_.take_unused(protocol_);
        if (unused) continue;
        stuck = buffers_.stuck();
        ticking_ = review();
        stuck = stuck && idle_ticks_ == 0;
        idle_lanes->remove(*this);
        if (ticking_) {
            tick_.post_after(tick_period);
        } else if (is_lane_ && phase_ != Phase::ended) {
            idle_lanes->push_back(*this);
        }
        break;
    }
    if (stuck) give_way(2 * Buffers::least_window);
}

// A reader that pauses is no reason to give up: the stream then moves the backlog to TCP.
void Link::review_memory() {
    if (!gives_up_) cramped_ticks_ = buffers_.was_cramped(protocol_) ? cramped_ticks_ + 1 : 0;
    if (is_lane_ && cramped_ticks_ >= cramped_ticks_to_return) gives_up_ = true;
    if (idle_ticks_ >= ticks_to_shrink) buffers_.shrink(protocol_);
    // A blocked writer would be woken only to fail again.
    if (!wants_room_ || idle_ticks_ == 0) buffers_.allow_growth();
}

// Returns whether another tick is needed.
bool Link::review() {
    const Inbound& inbound = protocol_.inbound();
    const SendRing& ring = protocol_.ring();
    const std::uint64_t activity = inbound.received() + inbound.consumed() + ring.written() +
                                   ring.posted() + protocol_.peer_consumed();
    idle_ticks_ = std::exchange(activity_, activity) == activity ? idle_ticks_ + 1 : 0;
    if (flushing_ && idle_ticks_ == 0) flushing::made_progress();
    if (closed_ && idle_ticks_ >= ticks_to_orphan) end("the peer takes no more bytes");
    if (phase_ == Phase::ended) return false;

    protocol_.propose_checkpoint();
    const bool waiting = protocol_.awaits_peer() || (wants_room_ && protocol_.writing()) || closed_;
    protocol_.report();
    // The probe when traffic stops finds a peer that died as it sent, and completes our last sends.
    if ((idle_ticks_ == 1 || (idle_ticks_ != 0 && waiting)) &&
        !protocol_.queue().expects_completion()) {
        protocol_.probe();
    }
    review_memory();
    send();
    announce();

    const bool may_shrink = protocol_.extended() && buffers_.has_grown() &&
                            inbound.readable() == 0 && !protocol_.ending().peer_shut_down;
    return idle_ticks_ <= ticks_to_shrink || waiting ||
           (may_shrink && idle_ticks_ < ticks_to_orphan);
}

void Link::set_keepalive(base::Duration interval) {
    const guest::Lock lock(mutex());
    keepalive_ = interval;
    if (phase_ == Phase::ended) return;
    keepalive_task_.cancel();
    if (interval != base::Duration::zero()) keepalive_task_.post_after(interval);
}

void Link::on_keepalive() {
    const guest::Lock lock(mutex());
    if (phase_ == Phase::ended || keepalive_ == base::Duration::zero()) return;
    if (!protocol_.queue().expects_completion()) protocol_.probe();
    send();
    keepalive_task_.post_after(keepalive_);
}

void Link::follow_tcp(std::size_t send_bytes, std::size_t receive_bytes) {
    const guest::Lock lock(mutex());
    buffers_.follow_tcp(send_bytes, receive_bytes);
    if (phase_ != Phase::ended && buffers_.window_for_unread(protocol_.inbound())) chore_.post();
    announce();
}

// The last message of the CM's handshake is usually just slower than the peer's first. rdma_notify
// stands in for one that is lost, but if the connection ends right after that call, Linux goes on
// repeating its reply, and rdma_destroy_id blocks for a minute.
void Link::await_last_word() {
    last_word_lost_at_ = base::now() + last_word_time;
    chore_.post_at(last_word_lost_at_);
}

void Link::on_chore() {
    Buffers::Growth window;
    Buffers::Growth ring;
    bool ended = false;
    bool last_word_is_lost = false;
    std::optional<Trial> trial;
    {
        const guest::Lock lock(mutex());
        if (fault_ != nullptr) {
            take_completions();
            end(fault_);
        }
        if (phase_ == Phase::listening && base::now() >= listen_until_) {
            phase_ = Phase::open;
            after_completions();
        }
        if (phase_ == Phase::listening && listen_until_ != base::never)
            chore_.post_at(listen_until_);
        if (base::now() >= end_at_) end("it was closed");
        ended = phase_ == Phase::ended;
        if (!ended && end_at_ != base::never) chore_.post_at(end_at_);
        window = std::exchange(wanted_[static_cast<unsigned>(Buffers::Use::window)], {});
        if (!window) window = buffers_.window_for_unread(protocol_.inbound());
        ring = std::exchange(wanted_[static_cast<unsigned>(Buffers::Use::ring)], {});
        if (phase_ == Phase::connecting && last_word_lost_at_ != base::never) {
            last_word_is_lost = base::now() >= last_word_lost_at_;
            if (!last_word_is_lost) chore_.post_at(last_word_lost_at_);
        }
        // A native peer may have spoken and closed already, and its bytes must not be lost.
        const bool passed = protocol_.queue().completed() != 0 || (ended && heard_ && !is_lane_);
        if (trying_ && (passed || ended)) {
            trying_ = false;
            trial = fault_ != nullptr ? Trial::lost : Trial::cut_short;
            if (passed) trial = Trial::passed;
        }
    }
    if (last_word_is_lost) cm_.notify_established();
    if (trial) std::exchange(tried_, nullptr)(*trial);
    if (ended) {
        if (!handshake_) release_device();
        return;
    }
    if (window) grow(Buffers::Use::window, window);
    if (ring) grow(Buffers::Use::ring, ring);
}

}  // namespace rs::rc
