// Finds the shared-memory lane for a TCP connection.
#pragma once

#include "core/socket/lane.hpp"

namespace rs::shm {

// Whether the other end is in this network namespace. At most three system calls.
bool peer_is_local(const Endpoints& endpoints);

// Call on the service thread. Empty only if memory is short:
// every other failure comes as a later lane_refused.
base::Ref<Search> start_search(const Endpoints& endpoints, base::Ref<Search::Client> client);

}  // namespace rs::shm
