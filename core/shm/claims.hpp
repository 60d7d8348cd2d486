// How the two ends of a Unix connection show each other which TCP sockets they hold.
//
// They share an epoll set. Only a holder can register a socket, nobody else can change its entry,
// and /proc shows the entry with the socket's inode. No user id is involved, and the set gives no
// access to the socket and does not keep it open.
//
// A process in the middle could pass the set on. So an entry carries the name that the dialler has
// bound, which is random, and counts only while its maker's end of that connection is still open.
#pragma once

#include <cstdint>
#include <vector>

#include "core/base/clock.hpp"
#include "core/guest/fd.hpp"

namespace rs::shm {

class Claims {
public:
    // The int methods return 0 or -errno.

    // For the dialler, before it connects: names `connection`, and makes the set.
    int create(int connection);
    // For the listener: takes the set that came over `connection`.
    int adopt(guest::Fd set, int connection);
    void close() { set_.reset(); }
    [[nodiscard]] int descriptor() const { return set_.get(); }

    int add(int socket) const;
    void remove(int socket) const;
    // -EACCES if the peer has not claimed this socket, or -ENOPKG if there is no /proc to say.
    [[nodiscard]] int check_peer(std::uint64_t inode);

private:
    int join(int connection, std::uint32_t name, bool as_dialler);
    int read();

    guest::Fd set_;
    // The dialler's name (31 bits), whether we are the dialler (1), and our end's inode (32).
    std::uint64_t tag_ = 0;
    std::uint64_t socket_device_ = 0;
    // The kernel formats the whole set for each reading, so one serves all that were in it.
    std::vector<std::uint64_t> peers_sockets_;  // sorted
    base::Time read_at_{};
};

}  // namespace rs::shm
