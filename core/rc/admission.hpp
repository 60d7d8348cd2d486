// Whether the kernel would have let a request through to a listener.
//
// The CM does not decide that. It takes a loopback address for the wildcard, knows nothing of a
// socket's interface or of other listeners on its port, and believes the IP addresses that a
// request claims.
#pragma once

#include <rdma/rdma_cma.h>

#include "core/rc/acceptor.hpp"

namespace rs::rc {

// `bound` is the listener's address, of any family.
bool admits(const sockaddr_storage& bound, const BindOptions& options,
            const verbs::Interface& interface, const rdma_cm_id& request);

}  // namespace rs::rc
