// Finds the shared-memory lane for a TCP connection.
#pragma once

#include "core/shm/rendezvous.hpp"

namespace rs::shm {

// Whether the addresses alone show that the other end is on this host.
inline bool peer_is_plainly_local(const Endpoints& endpoints) {
    return endpoints.peer.is_loopback() || endpoints.peer.same_host(endpoints.local);
}
// Whether it is in this network namespace, as far as a few system calls can tell. A client that
// NAT has redirected finds out only while its server is searching.
bool peer_is_local(const Endpoints& endpoints);

// Call on the service thread. Empty only if memory is short:
// every other failure comes as a later lane_refused.
base::Ref<Search> start_search(const Endpoints& endpoints, Place place,
                               base::Ref<Search::Client> client);

}  // namespace rs::shm
