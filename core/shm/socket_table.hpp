// The namespace's established TCP sockets, from /proc, for a process that may not use netlink.
#pragma once

#include <string_view>
#include <vector>

#include "core/base/clock.hpp"
#include "core/shm/mirror.hpp"

namespace rs::shm {

// Reading it costs as much as all the sockets, so searches that are under way share one reading.
class SocketTable {
public:
    // As find_mirror(). The connection was there at `since`.
    int find(const base::Address& local, const base::Address& peer, base::Time since,
             Mirror& mirror);
    void clear() { *this = {}; }

private:
    // An IPv6 address and a port, and then its peer's.
    using Key = std::array<std::uint32_t, 10>;
    struct Row {
        Key key;
        Mirror socket;
    };

    void add(std::string_view line);

    std::vector<Row> rows_;
    base::Time read_at_ = base::Time::min();
};

}  // namespace rs::shm
