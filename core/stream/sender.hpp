#pragma once

#include "core/stream/resume.hpp"

namespace rs::stream {

// What Handover needs done and measured in the sending direction.
class Sender {
public:
    // `acknowledged` is the TCP socket's count from before the peer could have granted.
    Sender(Carrier& carrier, Resume& resume, std::uint64_t acknowledged);

    event::Committed commit(const PeerState& peer);
    event::Resent resend(bool lane_failed);
    event::Ticked tick(Handover::Sending sending, base::Time time);

    // A process that was forked before the lane was made cannot see it. If this one is stopped or
    // dead, that needs to know whether its own bytes would pass a backlog.
    [[nodiscard]] bool has_elders() const { return told_ != Told::nobody_to_tell; }
    // False if one has gone ahead, so that the lane must take no more.
    [[nodiscard]] bool may_write() {
        return BOOST_LIKELY(told_ != Told::no_backlog) || tell(Told::backlog);
    }
    void review_backlog() {
        if (BOOST_UNLIKELY(told_ == Told::backlog) && resume_.lane().backlog() == 0)
            tell(Told::no_backlog);
    }

private:
    enum class Told : std::uint8_t { nobody_to_tell, no_backlog, backlog };

    bool tell(Told told);

    Told told_;
    Carrier& carrier_;
    Resume& resume_;
    std::uint64_t acknowledged_;
};

}  // namespace rs::stream
