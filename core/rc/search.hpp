// Finds the RC lane for a TCP connection.
#pragma once

#include "core/os/ref.hpp"
#include "core/socket/lane.hpp"

namespace rs::rc {

// Call on the service thread. Empty only if memory is short: every other failure comes as a later
// lane_refused.
os::Ref<Search> start_search(const Endpoints& endpoints, os::Ref<Search::Client> client);

}  // namespace rs::rc
