// Set-up, and the requests that come from above.
#include "core/rc/protocol.hpp"

namespace rs::rc {
namespace {

// A source is written again only after the peer has used the buffer that it published.
constexpr unsigned source_count = 2 * Inbound::max_unfilled + 1;
constexpr std::size_t source_size = sizeof(IomapEntry);
constexpr std::size_t slot_bytes = Targets::slots * sizeof(Slot);
// Lets the copy of one piece overlap the sending of the last.
constexpr std::size_t piece_size = 262144;
// A soft device shares the processors, so overlap gains less than each message costs in wake-ups.
constexpr std::size_t soft_piece_size = 2 * piece_size;

}  // namespace

// The slot table, the iomap table, then the sources of our writes to the peer's tables.
std::size_t Protocol::table_bytes(std::uint32_t iomap_entries) {
    return slot_bytes + iomap_entries * sizeof(IomapEntry) + source_count * source_size;
}

Buffer Protocol::source(unsigned index, std::size_t size) const {
    return setup_.tables.part(table_bytes(setup_.iomap_entries) - (index + 1) * source_size, size);
}

Hello Protocol::open(const Setup& setup) {
    setup_ = setup;
    queue_ = SendQueue(setup.send_queue, setup.iwarp);
    ring_.set_memory(setup.ring);
    if (setup.lane) ring_.retain();
    inbound_.set_window(setup.window, 2);

    Hello hello;
    hello.extension = extension_version;
    hello.credits = setup.credits;
    hello.iomap_entries = setup.iomap_entries;
    hello.table = setup.tables.part(0, Targets::slots).as_slot();
    hello.buffer = inbound_.publish(1).value_or(Slot{});
    hello.lane = setup.lane;
    return hello;
}

bool Protocol::start(const Hello& peer) {
    peer_ = peer;
    extended_ = peer.extension == extension_version;
    swaps_ = peer.big_endian != host_is_big_endian;
    if (peer.lane != setup_.lane || (peer.lane && !extended_)) return false;
    // rdma-core forgets that it is on iWARP when it meets the other byte order.
    if (setup_.iwarp && swaps_ && !extended_) return false;

    const std::uint16_t most = extended_ ? extended_credits : UINT16_MAX;
    // rdma-core posts no receives for our uncharged messages, and iWARP does not retry.
    const std::uint16_t margin = setup_.iwarp && !extended_ ? std::min(peer.credits / 2, 8) : 0;
    send_credits_ = SendCredits(std::min(peer.credits, most), margin);
    receive_credits_ = ReceiveCredits(std::min(setup_.credits, most));
    targets_.open(own_slots(), peer.buffer);
    return true;
}

// It ends where the peer's first buffer does. A lane's may be shorter than a packet, but then its
// send ring lies before it, and is unused until our GRANT has followed this.
Action Protocol::trial(std::size_t size) {
    if (!setup_.lane) size = std::min<std::size_t>(size, peer_.buffer.length);
    Action action;
    action.source = setup_.ring.part(0, size);
    action.address = peer_.buffer.address + peer_.buffer.length - size;
    action.key = peer_.buffer.key;
    action.signalled = true;
    queue_.add(action, ring_.posted());
    return action;
}

void Protocol::set_window(const Buffer& window) {
    const std::size_t largest_half = setup_.soft_device ? soft_piece_size : overdraft;
    const bool quarters =
        peer_.table.length >= Inbound::max_unfilled && window.size > 2 * largest_half;
    inbound_.set_window(window, quarters ? 4 : 2);
}

void Protocol::shrink_window() {
    if (!extended_ || recalled_at_ || inbound_.readable() != 0) return;
    recalled_at_ = inbound_.received();
    request(Control::recall);
}

void Protocol::set_ring(const Buffer& memory) {
    ring_.set_memory(memory);
    if (setup_.lane) request(Control::report_every);
}

// A lane takes what TCP would take back. A native stream's would be lost at exit if they
// had to wait for the peer's program, so it takes only what needs no help from that.
std::size_t Protocol::allowance() const {
    if (!writing() || withheld_) return 0;
    if (setup_.lane) return limit_ - std::min(limit_, backlog());
    // Gathered bytes may need a message for each of two buffers, and one where the ring wraps.
    const unsigned needed = peer_.credits >= 32 ? 4 : 1;
    if (!extended_ && send_credits_.available() < needed) return 0;
    const std::uint64_t end = std::max(sent_ + targets_.space(), overdraft_end_);
    const std::uint64_t written = sent_ + ring_.unsent();
    return end > written ? end - written : 0;
}

std::size_t Protocol::write(Cursor& data) {
    const std::size_t piece = setup_.soft_device ? soft_piece_size : piece_size;
    const std::size_t count = std::min({data.remaining(), allowance(), ring_.room(), piece});
    ring_.write(data, count);
    return count;
}

bool Protocol::awaits_peer() const {
    if (withheld_ || ending_.peer_disconnected) return false;
    return ring_.unsent() != 0 || epochs_.awaits_answer() || (extended_ && peer_consumed_ != sent_);
}

void Protocol::finish(std::uint32_t last) {
    if (last == Message::shutdown && sending_ == Sending::open) sending_ = Sending::shutdown_due;
    if (last == Message::disconnect && !sent_disconnect()) sending_ = Sending::disconnect_due;
}

void Protocol::set_parting(bool parting) {
    if (!extended_) return;
    parting_ = parting_unheard_ = parting;
    request(Control::parting);
}

bool Protocol::finished() const {
    if (got_disconnect_) return true;
    return (sent_disconnect() || ending_.peer_disconnected) && !queue_.expects_completion();
}

RemoteLane::Incoming Protocol::incoming() const {
    RemoteLane::Incoming incoming = epochs_.incoming(inbound_);
    incoming.stop_delivered = queue_.completed() >= stop_done_at_;
    incoming.stop_posted = stop_done_at_ != UINT64_MAX;
    return incoming;
}

void Protocol::end_epoch() {
    inbound_.end_at(inbound_.consumed());
    reported_ = inbound_.consumed();
    epochs_.end_epoch();
}

void Protocol::stop_receiving(bool reads_on) {
    inbound_.end_at(inbound_.consumed());
    const bool warns = reads_on && inbound_.consumed() != incoming().checkpoint;
    // No STOP will follow that warning.
    if (warns && setup_.iwarp) epochs_.ask();
    epochs_.stop(warns);
}

// What the last epoch left unread has gone by TCP. The peer drops its copy at the commit.
void Protocol::commit(std::uint64_t tcp_offset) {
    ring_.drop_unsent();
    ring_.release_to(peer_consumed_ = sent_);
    withheld_ = false;
    request(Control::report_every);
    epochs_.commit(tcp_offset, sent_);
}

void Protocol::set_limit(std::size_t bytes) {
    // A STOP reports, in one operand, all that has not been reported.
    limit_ = std::min<std::size_t>(bytes, Message::max_operand);
    request(Control::report_every);
}

void Protocol::propose_checkpoint() {
    if (setup_.lane && !withheld_ && backlog() == 0) epochs_.propose_checkpoint(sent_);
}

void Protocol::stop_sending() {
    withhold();
    epochs_.announce_resend();
}

RemoteLane::Stopped Protocol::decide_resend() {
    return {peer_consumed_, epochs_.decide_resend(peer_consumed_)};
}

void Protocol::announce(std::uint32_t index, const IomapEntry& entry) {
    announcements_.push_back({index, entry});
}

Slot Protocol::find_mapping(std::uint64_t offset) const {
    const auto* table = reinterpret_cast<const IomapEntry*>(setup_.tables.data + slot_bytes);
    for (std::uint32_t index = 0; index < mappings_seen_; ++index) {
        const Slot target = load(table[index].target);
        const std::uint64_t start = __atomic_load_n(&table[index].offset, __ATOMIC_RELAXED);
        if (!is_valid(target) || offset < start || offset - start >= target.length) continue;
        const auto skipped = static_cast<std::uint32_t>(offset - start);
        return {target.address + skipped, target.key, target.length - skipped};
    }
    return {};
}

bool Protocol::can_place() const {
    return writing() && ring_.unsent() == 0 && queue_.has_room_for_data();
}

Action Protocol::place(Cursor& data, const Slot& target) {
    const std::size_t size = ring_.memory().size;
    const std::size_t to_wrap = size - (ring_.written() & (size - 1));
    const std::size_t count =
        std::min({data.remaining(), std::size_t{target.length}, ring_.room(), to_wrap, piece_size});
    ring_.write(data, count);
    Action action;
    action.source = ring_.take(count);
    aim(action, target);
    queue_.add(action, ring_.posted());
    return action;
}

Action Protocol::place(const Buffer& source, const Slot& target) {
    Action action;
    action.source = source;
    action.signalled = true;
    aim(action, target);
    queue_.add(action, ring_.posted());
    return action;
}

}  // namespace rs::rc
