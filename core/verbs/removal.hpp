// Notice that a device is being removed, from the kernel's uevents. For this layer only.
//
// A soft device cannot be taken from its users. Its removal waits until they have all closed it,
// and the CM reports nothing before that, so `rdma link del` would wait for as long as we ran.
#pragma once

#include <array>
#include <functional>

#include "core/guest/fd.hpp"
#include "core/reactor/service.hpp"

namespace rs::verbs {

class RemovalNotices {
public:
    using Name = std::array<char, 32>;

    // `on_readable` runs on the service thread.
    RemovalNotices(base::RefCounted& owner, std::function<void()> on_readable);

    // Where the process may not have such a socket, there are no notices.
    void start();
    void stop();
    // Reads one uevent. True if it removes a verbs device, such as "uverbs0".
    bool take(Name& name);

private:
    guest::Fd socket_;
    reactor::Watch watch_;
};

}  // namespace rs::verbs
