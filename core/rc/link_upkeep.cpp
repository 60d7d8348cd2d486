// What the service thread does for a link: reports, probes, growing and shrinking.
//
// The tick runs while there is traffic, or something to wait for. Then the link is silent.
#include "core/rc/flushing.hpp"
#include "core/rc/link.hpp"

namespace rs::rc {
namespace {

constexpr auto tick_period = std::chrono::milliseconds(500);
constexpr unsigned ticks_to_shrink = 2;
constexpr unsigned ticks_to_orphan = 120;

}  // namespace

void Link::keep_ticking() {
    if (BOOST_LIKELY(ticking_) || phase_ == Phase::ended) return;
    ticking_ = true;
    idle_ticks_ = 0;
    tick_.post_after(tick_period);
}

void Link::on_tick() {
    for (;;) {
        verbs::Memory unused;
        const guest::Lock lock(mutex());
        if (phase_ == Phase::ended) return;
        unused = buffers_.take_unused(protocol_);
        if (unused) continue;
        ticking_ = review();
        if (ticking_) tick_.post_after(tick_period);
        return;
    }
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
    // TCP would take more, and the program may be counting on that.
    if (is_lane_ && idle_ticks_ != 0 && wants_room_ && buffers_.stuck(Buffers::Use::ring)) {
        end("too little memory can be pinned");
    }
    if (phase_ == Phase::ended) return false;

    protocol_.propose_checkpoint();
    const bool waiting = protocol_.awaits_peer() || (wants_room_ && protocol_.writing()) || closed_;
    protocol_.report();
    // The probe when traffic stops finds a peer that died as it sent, and completes our last sends.
    if ((idle_ticks_ == 1 || (idle_ticks_ != 0 && waiting)) &&
        !protocol_.queue().expects_completion()) {
        protocol_.probe();
    }
    if (idle_ticks_ >= ticks_to_shrink) buffers_.shrink(protocol_);
    // A blocked writer would be woken only to fail again.
    if (!wants_room_) buffers_.allow_growth();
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
    if (phase_ != Phase::ended && buffers_.window_needed(protocol_.inbound()) != 0) chore_.post();
    announce();
}

void Link::on_chore() {
    std::size_t window = 0;
    std::size_t ring = 0;
    bool ended = false;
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
        window = std::max(std::exchange(wanted_[static_cast<unsigned>(Buffers::Use::window)], 0),
                          buffers_.window_needed(protocol_.inbound()));
        ring = std::exchange(wanted_[static_cast<unsigned>(Buffers::Use::ring)], 0);
    }
    if (ended) {
        if (!handshake_) release_device();
        return;
    }
    if (window != 0) grow(Buffers::Use::window, window);
    if (ring != 0) grow(Buffers::Use::ring, ring);
}

}  // namespace rs::rc
