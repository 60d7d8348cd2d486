#include "core/shm/lane.hpp"

#include <poll.h>
#include <sched.h>
#include "core/base/futex.hpp"

namespace rs::shm {
namespace {

using namespace std::chrono_literals;

// A flood is this many small reads in a row, each this soon after the last, with no write between.
constexpr unsigned flood_reads = 8;
constexpr std::size_t small_read = 4096;
constexpr base::Duration flood_interval = 3000ns;
constexpr base::Duration flood_pause = 2000ns;

}  // namespace

Lane::Lane(guest::Mapping memory, unsigned side)
    : memory_(std::move(memory)),
      self_(header().ends[side]),
      other_(header().ends[1 - side]),
      reader_(header().pipes[1 - side], rings_of(1 - side)),
      writer_(header().pipes[side], rings_of(side)) {
    self_.cpu.store(-1, std::memory_order_relaxed);
}

Lane::~Lane() {
    announce(End::gone);
    if (link_) link_->remove(port_);
}

Rings Lane::rings_of(unsigned side) const {
    return {memory_.data() + main_offset(side), memory_.data() + spill_offset(side)};
}

bool Lane::join(base::Ref<Link> link) {
    if (!link->add(port_)) return false;
    link_ = std::move(link);
    return true;
}

void Lane::attach(Listener& listener) {
    listener_ = &listener;
    link_->listen(port_, listener);
}

void Lane::announce(End::Flag flag) {
    self_.flags.fetch_or(flag);
    if (link_ && peer_slot_ != no_slot) link_->ring(peer_slot_, Link::Bell::attention);
}

// Each look takes the writer's cache lines from it. In a flood of small writes, a reader that stays
// away for a moment lets the writer run several times as fast, and gets more for each miss.
void Lane::pace_reader(std::size_t bytes_read) {
    if (bytes_read > small_read || reader_.readable() != 0 || ++reads_since_write_ < flood_reads)
        return;
    const base::Time time = base::now();
    if (time - std::exchange(last_drained_, time) < flood_interval && worth_spinning()) {
        next_poll_ = time + flood_pause;
    }
}

const PeerState& Lane::poll() {
    if (BOOST_UNLIKELY(next_poll_ != base::Time{})) {
        while (base::now() < next_poll_) base::cpu_relax();
        next_poll_ = {};
    }
    // The flags first: whatever was written before one was set is then seen below.
    if (BOOST_UNLIKELY(port_.events.load(std::memory_order_acquire) != 0)) take_in_events();
    if (const std::uint32_t flags = other_.flags.load();
        BOOST_UNLIKELY((flags & ~flags_seen_) != 0)) {
        take_in_flags(flags);
    }
    if (reader_.poll()) {
        // A commit and its first bytes may both have come since the flags were read.
        if (BOOST_UNLIKELY(!peer_.committed)) take_in_flags(other_.flags.load());
        listener_->notify(POLLIN);
    }
    if (BOOST_UNLIKELY(wants_room_) && writer_.has_room()) {
        wants_room_ = false;
        listener_->notify(POLLOUT);
    }
    if (BOOST_UNLIKELY(reader_.corrupt() || writer_.corrupt())) peer_.corrupt = true;
    return peer_;
}

BOOST_NOINLINE void Lane::take_in_flags(std::uint32_t flags) {
    const std::uint32_t fresh = flags & ~flags_seen_;
    flags_seen_ |= flags;
    if ((fresh & End::granted) != 0) {
        peer_.granted = true;
        update_limit();
    }
    if ((fresh & End::committed) != 0) {
        peer_.committed = true;
        peer_.commit_offset = other_.commit_offset.load(std::memory_order_relaxed);
    }
    if ((fresh & (End::stopped_sending | End::resending)) != 0) note_stop();
    peer_.stopped_receiving = (flags_seen_ & End::stopped_receiving) != 0;
    peer_.resending = (flags_seen_ & End::resending) != 0;
    peer_.gone = peer_.gone || (flags_seen_ & End::gone) != 0;
}

BOOST_NOINLINE void Lane::take_in_events() {
    const std::uint32_t events = port_.events.exchange(0);
    if ((events & Port::peer_gone) != 0) peer_.gone = true;
    if ((events & Port::tick) != 0 && !sending_stopped_) {
        writer_.trim();
        tick_asked_ = writer_.has_grown();
        if (tick_asked_) link_->want_tick(port_);
    }
}

void Lane::note_stop() {
    if (!std::exchange(peer_.stopped_sending, true)) peer_.resume_offset = reader_.freeze();
}

BOOST_FORCEINLINE void Lane::note_cpu() {
    const int cpu = sched_getcpu();
    if (BOOST_UNLIKELY(cpu != cpu_)) self_.cpu.store(cpu_ = cpu, std::memory_order_relaxed);
}

bool Lane::worth_spinning() const {
    return other_.cpu.load(std::memory_order_relaxed) != sched_getcpu();
}

void Lane::arm(std::uint32_t events) {
    note_cpu();
    if ((events & (POLLIN | POLLRDNORM)) != 0) reader_.arm();
}

void Lane::set_buffers(std::size_t send_bytes, std::size_t receive_bytes) {
    send_buffer_ = send_bytes;
    self_.receive_buffer.store(receive_bytes, std::memory_order_relaxed);
    update_limit();
}

void Lane::update_limit() {
    // A buffer this large is one that the kernel tunes, and would have grown.
    constexpr std::size_t tuned = 1 << 20;
    const auto theirs =
        std::min<std::uint64_t>(other_.receive_buffer.load(std::memory_order_relaxed), spill_size);
    writer_.set_limit(send_buffer_ >= tuned ? spill_size : send_buffer_ + theirs);
}

std::size_t Lane::read(Cursor& data, ReadMode mode, std::size_t skip) {
    if (mode == ReadMode::peek) return reader_.peek(data, skip);
    note_cpu();
    std::size_t done = 0;
    // A large write that is still being published is worth following.
    while (!data.empty() && (reader_.readable() != 0 || (done >= piece_size && reader_.poll()))) {
        bool wake_writer = false;
        done += reader_.consume(data, mode == ReadMode::discard, wake_writer);
        if (BOOST_UNLIKELY(wake_writer)) link_->ring(peer_slot_, Link::Bell::wake);
    }
    // What that poll found has had no edge.
    if (done >= piece_size && reader_.readable() != 0) listener_->notify(POLLIN);
    pace_reader(done);
    return done;
}

void Lane::stop_receiving() {
    note_stop();
    announce(End::stopped_receiving);
}

void Lane::commit(std::uint64_t tcp_offset) {
    self_.commit_offset.store(tcp_offset, std::memory_order_relaxed);
    announce(End::committed);
}

bool Lane::writable() {
    if (BOOST_LIKELY(writer_.has_room())) return true;
    want_room();
    return writer_.has_room();
}

// A full pipe is rare, so it always arms: whoever waits may have armed while there was still room.
void Lane::want_room() {
    wants_room_ = true;
    writer_.arm();
}

std::size_t Lane::write(Cursor& data) {
    reads_since_write_ = 0;
    note_cpu();
    const bool may_spin = other_.cpu.load(std::memory_order_relaxed) != cpu_;
    std::size_t done = 0;
    while (!data.empty()) {
        bool wake_reader = false;
        const std::size_t count = writer_.write(data, may_spin, wake_reader);
        if (BOOST_UNLIKELY(wake_reader)) link_->ring(peer_slot_, Link::Bell::wake);
        if (count == 0) {
            want_room();
            break;
        }
        done += count;
    }
    if (BOOST_UNLIKELY(writer_.has_grown() && !tick_asked_)) {
        tick_asked_ = true;
        link_->want_tick(port_);
    }
    return done;
}

BOOST_FORCEINLINE bool Lane::peer_is_steady() const {
    return (other_.flags.load() & ~(End::granted | End::committed)) == 0 &&
           port_.events.load(std::memory_order_relaxed) == 0;
}

Lane::Shortcut Lane::write_small(std::span<const std::byte> bytes) {
    if (!writer_.fits_in_page(bytes.size()) || peer_.gone || !peer_is_steady())
        return Shortcut::declined;
    reads_since_write_ = 0;
    note_cpu();
    if (BOOST_UNLIKELY(writer_.write_in_page(bytes))) link_->ring(peer_slot_, Link::Bell::wake);
    return peer_is_steady() ? Shortcut::written : Shortcut::written_so_poll;
}

std::uint64_t Lane::stop_sending() {
    sending_stopped_ = true;
    wants_room_ = false;
    const std::uint64_t offset = writer_.freeze();
    self_.flags.fetch_or(End::stopped_sending);  // confirm_resend() follows, and rings
    return offset;
}

}  // namespace rs::shm
