#include "core/stream/sender.hpp"

namespace rs::stream {

Sender::Sender(Carrier& carrier, Resume& resume, std::uint64_t acknowledged)
    : told_(carrier.socket().may_have_other_holders() && !resume.traits().dies_with_process
                ? Told::no_backlog
                : Told::nobody_to_tell),
      carrier_(carrier),
      resume_(resume),
      acknowledged_(acknowledged) {}

bool Sender::tell(Told told) {
    if (!carrier_.socket().share().set_lossy(told == Told::backlog)) return false;
    told_ = told;
    return true;
}

event::Committed Sender::commit(const PeerState& peer) {
    using Outcome = event::Committed::Outcome;
    // No later write will come to push out what Nagle's algorithm or a cork holds.
    if (!tcp::push(carrier_.fd())) return {Outcome::queue_busy};
    const tcp::Written written = carrier_.written();
    if (!written.open) return {Outcome::too_late};
    // The peer's count at its grant must lie between two of ours.
    const std::uint64_t ahead = (peer.granted_at - acknowledged_) & PeerState::offset_mask;
    if (acknowledged_ + ahead > written.total || !carrier_.counts_agree())
        return {Outcome::counts_differ};
    resume_.fit_buffers();
    if (!resume_.commit(written.total, has_elders())) return {Outcome::queue_busy};
    return {Outcome::done, resume_.lane().written()};
}

event::Resent Sender::resend(bool lane_failed) {
    std::size_t count = 0;
    const event::Resent::Outcome outcome = resume_.resend(lane_failed, count);
    carrier_.socket().status().take_back(count);
    carrier_.socket().add_kernel_bytes(count);
    review_backlog();
    return {outcome};
}

event::Ticked Sender::tick(Handover::Sending sending, base::Time time) {
    if (sending == Handover::Sending::draining)
        return {time, tcp::unsent(carrier_.fd()), true, resume_.patience(true)};
    if (sending != Handover::Sending::lane) return {time, 0, false, {}};
    Lane& lane = resume_.lane();
    const std::size_t backlog = lane.backlog();
    return {time, lane.written() - backlog, backlog != 0, resume_.patience(!lane.writable())};
}

}  // namespace rs::stream
