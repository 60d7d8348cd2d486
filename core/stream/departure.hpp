// The part of an occasion that the program's own call sees to, once Handover has done all that it
// can at once: the moment of grace, and the rest of the unread bytes.
#pragma once

#include "core/stream/stand_in.hpp"

namespace rs::stream {

// What was done to the socket for a close, and must be undone if an exec fails.
struct Undo {
    std::optional<::linger> linger;
    bool deaf = false;
};

// Under the socket's lock, before Session::occur().
void prepare_for(const Plan& plan, Session& session, Carrier& carrier, Undo& undo);

// Under the socket's lock. Whether the call should still wait for the peer.
bool must_wait(const Plan& plan, const Session& session, const Carrier& carrier);

enum class Conclusion : std::uint8_t {
    lane_stays,
    lane_ends,
    stood_in,  // the lane ends, and the kernel socket is another
};
// Under the socket's lock, when the wait is over.
Conclusion conclude(const Plan& plan, Session& session, Carrier& carrier,
                    const Addresses& addresses, Undo& undo);

}  // namespace rs::stream
