// The last resort for a dead peer's unread bytes, when a holder that cannot see the lane needs
// them.
#pragma once

#include <netinet/in.h>

#include "core/stream/session.hpp"

namespace rs::stream {

// A socket's addresses as the kernel reports them, kept for when it no longer would.
struct Addresses {
    struct One {
        sockaddr_in6 address{};
        socklen_t length = sizeof address;

        // As getsockname.
        int copy_out(sockaddr* out, socklen_t* room) const;
    };

    Addresses() = default;
    explicit Addresses(int fd);

    One local;
    One peer;
};

// Moves all that the stream has unread into a new connection between the same hosts, ends that as
// the old one ended, and puts it in the place of each of the socket's descriptors. If that cannot
// be done it changes nothing, and returns false. Call under the socket's lock.
bool substitute_stand_in(Session& session, Carrier& carrier, const Addresses& addresses);

}  // namespace rs::stream
