#pragma once

#include <memory>

#include "core/rc/link.hpp"
#include "core/socket/lane.hpp"

namespace rs::rc {

// Short queues keep an idle lane small. Gathering makes up for them.
Sizes lane_sizes();

// If memory is short it aborts the link, and is empty.
std::unique_ptr<Lane> make_lane(const base::Ref<Link>& link, std::uint64_t token);

}  // namespace rs::rc
