// The TCP socket at the other end of a connection within one host.
#pragma once

#include <sys/types.h>

#include <cstdint>

#include "core/base/address.hpp"

namespace rs::shm {

struct Mirror {
    uid_t owner = 0;
    std::uint64_t inode = 0;  // 0 until it has been accepted
    std::uint32_t unread = 0;
};

// A quick look misses a socket that is bound to a device.
enum class Effort : std::uint8_t { quick, thorough };

// Returns 0, -ENOENT if this network namespace has no such established socket, or another -errno.
int find_mirror(const base::Address& local, const base::Address& peer, Effort effort,
                Mirror& mirror);

// Whether a process with this user id may speak for the mirror. Anyone can take a rendezvous name.
bool may_speak_for(uid_t user, const Mirror& mirror);

}  // namespace rs::shm
