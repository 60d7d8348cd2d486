#pragma once

#include <memory>

#include "core/rc/connection.hpp"
#include "core/rc/link.hpp"

namespace rs::rc {

// On the service thread. If memory is short it aborts the link, and is empty.
std::unique_ptr<Connection> make_connection(const base::Ref<Link>& link);

}  // namespace rs::rc
