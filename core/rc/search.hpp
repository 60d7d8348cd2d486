// Finds the RC lane for a TCP connection.
#pragma once

#include "core/base/ref.hpp"
#include "core/socket/lane.hpp"

namespace rs::rc {

// Call on the service thread. Empty only if memory is short: every other failure comes as a later
// lane_refused.
base::Ref<Search> start_search(const Endpoints& endpoints, base::Ref<Search::Client> client);

}  // namespace rs::rc
