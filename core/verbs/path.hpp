// What goes into a path beside its addresses.
#pragma once

#include "core/base/marking.hpp"
#include "core/verbs/cm.hpp"

namespace rs::verbs {

// Before the route is resolved.
void mark(CmId& id, base::Marking marking);
void mark(ibv_ah_attr& path, const Device& device, base::Marking marking);

// As RDMA_OPTION_IB_PATH takes it.
ibv_path_data to_path_data(const ibv_sa_path_rec& route);

}  // namespace rs::verbs
