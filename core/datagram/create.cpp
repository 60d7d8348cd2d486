#include "core/datagram/create.hpp"

namespace rs::datagram {

os::Ref<Socket> create(int /*fd*/, int /*domain*/, const config::Policy& /*policy*/) {
    return {};
}

}  // namespace rs::datagram
