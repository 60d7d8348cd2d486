#pragma once

#include "core/stream/resume.hpp"

namespace rs::stream {

// What Handover needs done and measured in the sending direction.
class Sender {
public:
    // `acknowledged` is the TCP socket's count from before the peer could have granted.
    Sender(Carrier& carrier, Resume& resume, std::uint64_t acknowledged)
        : carrier_(carrier), resume_(resume), acknowledged_(acknowledged) {}

    event::Committed commit(const PeerState& peer);
    event::Resent resend(bool lane_failed);
    event::Ticked tick(Handover::Sending sending, base::Time time);

private:
    Carrier& carrier_;
    Resume& resume_;
    std::uint64_t acknowledged_;
};

}  // namespace rs::stream
