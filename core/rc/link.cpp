// A link's data path. While busy it allocates nothing and makes no system call.
#include "core/rc/link.hpp"

#include <poll.h>

namespace rs::rc {

void Link::attach(Listener& listener) {
    const guest::Lock lock(mutex());
    listener_ = &listener;
    announce();
}

Link::Status Link::poll() {
    const guest::Lock lock(mutex());
    take_completions();
    return status();
}

BOOST_FORCEINLINE Ending Link::ending() const {
    const Ending said = protocol_.ending();
    if (BOOST_LIKELY(phase_ != Phase::ended) || said.peer_disconnected) return said;
    // A peer may hang up on our DISCONNECT.
    const bool orderly = (protocol_.sent_disconnect() || protocol_.peer_is_parting()) && !corrupt_;
    return {said.peer_shut_down || orderly, orderly, !orderly};
}

BOOST_FORCEINLINE Link::Status Link::status() const {
    Status status{ending(), protocol_.peer_state(), protocol_.inbound().readable()};
    status.peer.gone = phase_ == Phase::ended || status.ending.peer_shut_down;
    status.peer.corrupt = corrupt_;
    if (gives_up_) status.peer.shortage = status::Reason::no_pinned_memory;
    status.peer.changes += status.peer.gone + status.peer.corrupt + gives_up_;
    return status;
}

void Link::arm(std::uint32_t events) {
    const guest::Lock lock(mutex());
    if (phase_ == Phase::ended) return;
    armed_ |= events & POLLIN;
    if ((events & POLLOUT) != 0) {
        wants_room_ |= !has_room();
        if (wants_room_ || wants_placement_ || source_free_at_ != 0) armed_ |= POLLOUT;
    }
    if (armed_ == 0) return;
    poster_.queue_pair().set_awaited(true);
    take_completions();  // what came before the arming raises no event
}

std::size_t Link::read(Cursor& data, ReadMode mode, std::size_t skip, Ending* polled) {
    std::size_t count = 0;
    Buffers::Growth larger;
    {
        const guest::Lock lock(mutex());
        if (polled != nullptr) {
            // What is known to be there needs no look at the device.
            if (protocol_.inbound().readable() < skip + data.remaining()) take_completions();
            *polled = ending();
        }
        const verbs::QueuePair::Copying copying(
            queue_pair(), std::min(data.remaining(), protocol_.inbound().readable()));
        count = protocol_.read(data, mode, skip);
        if (count == 0 || mode == ReadMode::peek || phase_ == Phase::ended) return count;
        larger = buffers_.window_wanted(protocol_.inbound(), was_starved_);
        if (larger) was_starved_ = false;
        send();
        keep_ticking();
    }
    if (BOOST_UNLIKELY(larger.size != 0)) grow(Buffers::Use::window, larger);
    return count;
}

bool Link::has_room() const {
    const SendRing& ring = protocol_.ring();
    const std::size_t least = is_lane_ ? protocol_.limit() / 4 : 0;
    if (phase_ == Phase::ended || protocol_.allowance() <= least) return false;
    return ring.room() >= ring.memory().size / 4 ||
           buffers_.can_grow(Buffers::Use::ring, ring.memory().size);
}

bool Link::writable() {
    const guest::Lock lock(mutex());
    if (has_room()) return true;
    wants_room_ = true;
    return false;
}

std::size_t Link::make_room(std::size_t wanted) {
    for (bool may_grow = true;; may_grow = false) {
        Buffers::Growth larger;
        {
            const guest::Lock lock(mutex());
            wanted = phase_ == Phase::ended ? 0 : std::min(wanted, protocol_.allowance());
            const std::size_t room = std::min(wanted, protocol_.ring().room());
            if (may_grow && room < wanted)
                larger = buffers_.ring_wanted(protocol_.ring(), wanted - room);
            wants_room_ |= room == 0 && !larger;
            if (!larger) return room;
        }
        grow(Buffers::Use::ring, larger);
    }
}

std::size_t Link::write(Cursor& data, bool poll_first) {
    const std::size_t wanted = data.remaining();
    for (;;) {
        Buffers::Growth larger;
        {
            const guest::Lock lock(mutex());
            if (std::exchange(poll_first, false)) {
                take_completions();
                if (protocol_.ending().peer_disconnected) break;
            }
            const verbs::QueuePair::Copying copying(queue_pair(), data.remaining());
            for (bool polled = false; phase_ != Phase::ended && !data.empty();) {
                const bool first = data.remaining() == wanted;
                const bool took = protocol_.write(data) != 0;
                if (took && first) ++poster_.counters().writes;
                if (!took && polled) break;
                polled = !took;
                if (!took) take_completions();
                if (took && protocol_.gathering()) {
                    poster_.queue_pair().set_pressing(true);
                } else {
                    send();
                }
            }
            if (phase_ == Phase::ended) break;
            keep_ticking();
            const std::size_t waiting =
                data.empty() ? 0 : std::min(data.remaining(), protocol_.allowance());
            larger = buffers_.ring_wanted(protocol_.ring(), waiting);
            wants_room_ |= !data.empty() && (!larger || guest::in_signal_handler());
        }
        if (BOOST_LIKELY(!larger)) break;
        grow(Buffers::Use::ring, larger);
        if (data.empty() || guest::in_signal_handler()) break;
    }
    return wanted - data.remaining();
}

ssize_t Link::place(Cursor& data, std::uint64_t offset, const Buffer& mapped_source) {
    const guest::Lock lock(mutex());
    if (!protocol_.can_place() || protocol_.ring().room() == 0) {
        protocol_.push();
        send();
    }
    take_completions();
    if (phase_ == Phase::ended || !protocol_.writing()) return -EPIPE;
    const Slot target = protocol_.find_mapping(offset);
    if (target.length == 0) return -ENXIO;
    if (phase_ != Phase::open || !protocol_.can_place() || protocol_.ring().room() == 0) {
        wants_placement_ = true;
        return -EAGAIN;
    }
    const verbs::QueuePair::Copying copying(queue_pair(),
                                            mapped_source.size != 0 ? 0 : data.remaining());
    Action action;
    if (mapped_source.size != 0) {
        constexpr std::size_t largest = 1U << 30;
        const std::size_t size =
            std::min({mapped_source.size, std::size_t{target.length}, largest});
        action = protocol_.place(mapped_source.part(0, size), target);
        data.advance(size);
        source_free_at_ = protocol_.queue().posted();
    } else {
        action = protocol_.place(data, target);
        const std::size_t waiting = action.source.size < target.length ? data.remaining() : 0;
        if (const Buffers::Growth larger = buffers_.ring_wanted(protocol_.ring(), waiting)) {
            wanted_[static_cast<unsigned>(Buffers::Use::ring)] = larger;
            chore_.post();
        }
    }
    post({&action, 1});
    keep_ticking();
    ++poster_.counters().writes;
    return static_cast<ssize_t>(action.source.size);
}

RemoteLane::Stopped Link::stop_sending() {
    const guest::Lock lock(mutex());
    wants_room_ = false;
    protocol_.stop_sending();
    send();
    take_completions();
    const RemoteLane::Stopped stopped = protocol_.decide_resend();
    send();
    return stopped;
}

bool Link::source_in_use() {
    const guest::Lock lock(mutex());
    if (source_free_at_ != 0) take_completions();
    return phase_ != Phase::ended && protocol_.queue().completed() < source_free_at_;
}

void Link::take_completions() {
    if (phase_ != Phase::ended) queue_pair().poll();
}

void Link::send() {
    if (phase_ == Phase::open && protocol_.may_have_next()) send_due();
    if (phase_ == Phase::open) poster_.queue_pair().set_pressing(protocol_.ring().unsent() != 0);
}

// Setting up a batch costs more than finding that there is no use for one.
void Link::send_due() {
    Action first;
    if (!protocol_.next(first)) return;
    if (protocol_.may_have_next()) return send_batches(first);
    post({&first, 1});
}

BOOST_NOINLINE void Link::send_batches(const Action& first) {
    Action actions[Poster::batch_size];
    actions[0] = first;
    for (std::size_t count = 1; phase_ == Phase::open; count = 0) {
        while (count < Poster::batch_size && protocol_.next(actions[count])) ++count;
        if (count != 0) post({actions, count});
        if (count < Poster::batch_size) return;
    }
}

void Link::post(std::span<const Action> actions) {
    if (poster_.post(actions)) return;
    // The queue pair has failed, but what the peer sent before that may not have been polled.
    fault_ = "the device refused a send";
    phase_ = Phase::connecting;
    chore_.post();
}

bool Link::is_full() {
    const guest::Lock lock(mutex());
    return protocol_.inbound().starved() && !buffers_.window_for_unread(protocol_.inbound());
}

// Registering is slow and calls malloc: not under the lock, and not in a signal handler.
void Link::grow(Buffers::Use use, Buffers::Growth growth) {
    if (guest::in_signal_handler()) {
        const guest::Lock lock(mutex());
        wanted_[static_cast<unsigned>(use)] = growth;
        if (phase_ != Phase::ended) chore_.post();
        return;
    }
    const base::Ref<verbs::Domain> domain = live_domain();
    if (!domain) return;
    verbs::Memory memory = Buffers::allocate(*domain, use, growth);
    const guest::Lock lock(mutex());
    if (phase_ == Phase::ended) return;
    const verbs::QueuePair::Copying copying(
        queue_pair(), use == Buffers::Use::ring ? protocol_.ring().used() : 0);
    buffers_.install(protocol_, use, growth, memory);
    // A waiter under a low-water mark must hear that the window is full.
    if (use == Buffers::Use::window && !is_lane_ && buffers_.window_was_refused())
        announced_bytes_ = 0;
    std::size_t& largest = poster_.counters().largest_window;
    largest = std::max(largest, protocol_.inbound().window().size);
    send();
    keep_ticking();
    announce();
}

void Link::on_completion(const ibv_wc& completion) {
    if (phase_ == Phase::ended || corrupt_) return;
    if (BOOST_UNLIKELY(completion.status != IBV_WC_SUCCESS)) {
        timed_out_ = timed_out_ || completion.status == IBV_WC_RETRY_EXC_ERR;
        if (fault_ != nullptr) return;
        fault_ = timed_out_ ? "the peer does not acknowledge" : "the queue pair failed";
    } else if (!Poster::is_receive(completion)) {
        ++poster_.counters().signalled;
        if (completion.wr_id != Poster::unwanted_id) protocol_.on_completed(completion.wr_id);
    } else if (BOOST_UNLIKELY(!poster_.is_message(completion))) {
        corrupt_ = true;
    } else if (BOOST_UNLIKELY(phase_ == Phase::opening)) {
        ++early_messages_;  // on iWARP a message can overtake the event that brings the hello
    } else {
        receive(completion.imm_data);
    }
}

void Link::receive(std::uint32_t immediate) {
    if (!std::exchange(heard_, true) && accepted_ && !iwarp_ && phase_ == Phase::connecting)
        await_last_word();
    corrupt_ |= !protocol_.on_message(poster_.take_message(immediate, protocol_.swaps()));
    was_starved_ |= protocol_.inbound().starved();
}

void Link::after_completions() {
    if (corrupt_) return end("the peer broke the protocol");
    if (fault_ != nullptr) return end(fault_);
    if (phase_ == Phase::opening || phase_ == Phase::ended) return;
    if (poster_.receives_due() || protocol_.needs_repost()) {
        if (!poster_.post_receives()) return end("the device refused a receive");
        protocol_.on_reposted();
    }
    if (phase_ == Phase::listening && heard_) phase_ = Phase::open;
    send();
    if (BOOST_UNLIKELY(trying_ || buffers_.window_for_unread(protocol_.inbound()))) chore_.post();
    if (protocol_.inbound().received() != announced_bytes_) keep_ticking();
    announce();
    if (BOOST_UNLIKELY(closed_ || protocol_.got_disconnect())) end_if_finished();
}

void Link::on_failure() {
    end("the device or its port failed");
}

void Link::announce() {
    if (listener_ == nullptr) return;
    std::uint32_t events = 0;
    const std::uint64_t received = protocol_.inbound().received();
    if (std::exchange(announced_bytes_, received) != received) events |= POLLIN;
    if (wants_room_ && has_room()) {
        wants_room_ = false;
        events |= POLLOUT;
    }
    if (wants_placement_ && phase_ == Phase::open && protocol_.can_place() &&
        protocol_.ring().room() != 0) {
        wants_placement_ = false;
        events |= POLLOUT;
    }
    if (source_free_at_ != 0 && protocol_.queue().completed() >= source_free_at_) {
        source_free_at_ = 0;
        events |= POLLOUT;
    }

    // These only ever grow, so their sum tells a change.
    const auto [ending, peer, readable] = status();
    const unsigned flags =
        ending.peer_shut_down + ending.peer_disconnected + ending.reset + peer.changes;
    const bool changed = std::exchange(announced_flags_, flags) != flags;
    if (changed && !is_lane_) events |= POLLIN | POLLOUT;

    if ((armed_ & events) != 0) {
        armed_ &= ~events;
        if (armed_ == 0) poster_.queue_pair().set_awaited(false);
    }
    if (events != 0) listener_->notify(events);
    if (changed && is_lane_) listener_->attention();
}

}  // namespace rs::rc
