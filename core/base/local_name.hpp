#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <string_view>

#include "core/base/sys.hpp"

namespace rs::base {

// A Unix socket name. Unless it is a path, it is abstract and vanishes with its socket.
class LocalName {
public:
    template <typename... Args>
    explicit LocalName(const char* format, Args... args) {
        constexpr int room = sizeof address_.sun_path - 1;
        const int size =
            std::min(std::snprintf(address_.sun_path + 1, room, format, args...), room - 1);
        length_ = offsetof(sockaddr_un, sun_path) + 1 + size;
    }

    static LocalName path(const char* directory, const char* entry) {
        LocalName name;
        std::snprintf(name.address_.sun_path, sizeof name.address_.sun_path, "%s/%s", directory,
                      entry);
        return name;
    }
    static LocalName of_peer(int fd) {
        LocalName name;
        sys::call(SYS_getpeername, fd, &name.address_, &name.length_);
        return name;
    }

    // With its leading zero, if it is abstract. A path ends with one.
    [[nodiscard]] std::string_view text() const {
        return {address_.sun_path,
                std::min<std::size_t>(length_, sizeof address_) - offsetof(sockaddr_un, sun_path)};
    }
    [[nodiscard]] int bind(int fd) const { return sys::call_int(SYS_bind, fd, &address_, length_); }
    [[nodiscard]] int connect(int fd) const {
        return sys::call_int(SYS_connect, fd, &address_, length_);
    }

private:
    LocalName() = default;

    sockaddr_un address_{AF_UNIX, {}};
    socklen_t length_ = sizeof address_;
};

inline long open_local_socket(int type) {
    return sys::call(SYS_socket, AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

}  // namespace rs::base
