// Finds the shared-memory lane for a TCP connection.
#pragma once

#include "core/socket/lane.hpp"

namespace rs::shm {

// Whether the addresses alone show that the other end is on this host.
inline bool peer_is_plainly_local(const Endpoints& endpoints) {
    return endpoints.peer.is_loopback() || endpoints.peer.same_host(endpoints.local);
}
// Whether the other end is in this network namespace. At most three system calls.
bool peer_is_local(const Endpoints& endpoints);

// Whether a search would find the peer waiting. Three system calls.
bool peer_is_searching(const Endpoints& endpoints);

// Call on the service thread. Empty only if memory is short:
// every other failure comes as a later lane_refused.
base::Ref<Search> start_search(const Endpoints& endpoints, base::Ref<Search::Client> client);

}  // namespace rs::shm
