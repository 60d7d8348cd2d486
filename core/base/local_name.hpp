#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>

#include "core/base/sys.hpp"

namespace rs::base {

// A Unix socket name in the abstract namespace, which vanishes with its socket.
class LocalName {
public:
    template <typename... Args>
    explicit LocalName(const char* format, Args... args) {
        constexpr int room = sizeof address_.sun_path - 1;
        const int size =
            std::min(std::snprintf(address_.sun_path + 1, room, format, args...), room - 1);
        length_ = offsetof(sockaddr_un, sun_path) + 1 + size;
    }

    [[nodiscard]] int bind(int fd) const { return sys::call_int(SYS_bind, fd, &address_, length_); }
    [[nodiscard]] int connect(int fd) const {
        return sys::call_int(SYS_connect, fd, &address_, length_);
    }

private:
    sockaddr_un address_{AF_UNIX, {}};
    socklen_t length_;
};

inline long open_local_socket(int type) {
    return sys::call(SYS_socket, AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

}  // namespace rs::base
