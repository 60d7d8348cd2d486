// What the two ends of a lane say about its epochs: grants, commits, checkpoints and stops.
// core/socket/remote_lane.hpp has the terms.
#pragma once

#include <optional>

#include "core/rc/inbound.hpp"
#include "core/socket/remote_lane.hpp"

namespace rs::rc {

class Epochs {
public:
    // Whether a message of this kind costs a credit.
    static bool is_charged(Control control) {
        return control < Control::resend_coming || control > Control::stop;
    }

    // False if the peer has broken the protocol.
    [[nodiscard]] bool on_message(Message message, Inbound& inbound);
    // The next message that is due, and that needs no credit unless there is one.
    std::optional<Control> next(bool has_credit);
    [[nodiscard]] std::uint64_t operand(Control control) const;
    [[nodiscard]] bool has_requests() const { return requests_ != 0; }
    [[nodiscard]] const PeerState& peer() const { return peer_; }

    // Receiving.
    void grant(std::uint64_t received);
    void ask() { request(Control::ask); }
    void end_epoch() { cancel(Control::checkpoint_heard); }
    // With `warns`, a STOPPING goes first, and the STOP waits for release_stop().
    void stop(bool warns);
    void release_stop();
    [[nodiscard]] bool stopped() const { return stopped_; }
    [[nodiscard]] bool has_commit() const { return incoming_.commits != 0; }
    // Before each read.
    void keep_sample(Inbound& inbound) {
        if (BOOST_UNLIKELY(inbound.consumed() == incoming_.checkpoint)) take_sample(inbound);
    }
    [[nodiscard]] RemoteLane::Incoming incoming(const Inbound& inbound) const;

    // Sending. `offset` counts the lane's bytes.
    void commit(std::uint64_t tcp_offset, std::uint64_t offset);
    // All that was written, up to `offset`, is known to have been read.
    void propose_checkpoint(std::uint64_t offset);
    [[nodiscard]] bool awaits_answer() const { return proposed_.has_value(); }
    // The peer must hear the first before the second is decided: then, once its STOP has been
    // delivered and it has not heard, it knows that no record will come.
    void announce_resend();
    // Returns whether a resend from `offset` needs a record.
    bool decide_resend(std::uint64_t offset);

private:
    static constexpr std::uint32_t bit(Control control) {
        return 1U << static_cast<unsigned>(control);
    }
    void request(Control control) { requests_ |= bit(control); }
    void cancel(Control control) { requests_ &= ~bit(control); }
    void on_commit(Inbound& inbound);
    void take_sample(Inbound& inbound);

    std::uint32_t requests_ = 0;  // a bit for each Control that is due, sent in that order
    PeerState peer_;

    RemoteLane::Incoming incoming_;
    std::uint64_t arriving_offset_ = 0;
    std::uint64_t settled_at_ = 0;
    std::uint64_t granted_at_ = 0;
    std::uint32_t grants_ = 0;
    bool stopped_ = false;
    bool holds_stop_ = false;

    std::uint64_t commit_offset_ = 0;
    std::uint64_t checkpoint_ = 0;
    std::optional<std::uint64_t> proposed_;
    bool peer_stopped_ = false;
    bool resends_from_stop_ = false;
};

}  // namespace rs::rc
