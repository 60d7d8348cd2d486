// The host's network interfaces, which the CM does not know by name.
#pragma once

#include <net/if.h>

#include <array>
#include <vector>

#include "core/base/address.hpp"

namespace rs::verbs {

// What a socket is tied to by SO_BINDTODEVICE or SO_BINDTOIFINDEX. By default, every interface.
class Interface {
public:
    static Interface of(int fd);

    [[nodiscard]] bool is_any() const { return name_[0] == 0; }
    // These two call malloc. The first returns 0 or -errno.
    int addresses(std::vector<base::Address>& found) const;
    [[nodiscard]] bool has(const base::Address& address) const;

private:
    std::array<char, IFNAMSIZ> name_{};
};

}  // namespace rs::verbs
