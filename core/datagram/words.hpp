// What the two ends of a lease say to each other.
#pragma once

#include "core/ud/queue_pair.hpp"

namespace rs::datagram {

// Sequence numbers wrap.
inline bool precedes(std::uint32_t first, std::uint32_t second) {
    return static_cast<std::int32_t>(first - second) < 0;
}

// `to` is a lease or a grant. If this is lost, the lease runs out.
void tell(const auto& to, ud::LeaseHeader header) {
    header.ticket = to.ticket;
    const ud::Encoded word = header.encode();
    if (to.route.send(to.queue_pair, word.bytes(), {nullptr, 0}, true) != -EAGAIN) return;
    to.route.queue_pair().flush();
    to.route.send(to.queue_pair, word.bytes(), {nullptr, 0}, true);
}

}  // namespace rs::datagram
