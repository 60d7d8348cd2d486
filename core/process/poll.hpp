// poll and select over a mix of managed sockets and kernel descriptors.
//
// `direct` makes the program's own call, and returns its count or -errno. It is used when no socket
// in the call is managed.
#pragma once

#include <poll.h>
#include <sys/select.h>

#include <memory>

#include "core/process/table.hpp"
#include "core/process/wait.hpp"

namespace rs::process {

// Whether the kernel refuses so many entries, before it reads any. It takes a system call.
bool exceeds_descriptor_limit(nfds_t count);

inline bool any_is_ours(const pollfd* fds, nfds_t count) {
    if (descriptions.end() == 0 || fds == nullptr) return false;
    if (BOOST_UNLIKELY(count > FD_SETSIZE) && exceeds_descriptor_limit(count)) return false;
    for (nfds_t i = 0; i < count; ++i) {
        if (is_ours(fds[i].fd)) return true;
    }
    return false;
}

// It sets `has_waited` if its first look finds nothing.
int poll(pollfd* fds, nfds_t count, const WaitLimits& limits, Attempt direct,
         bool* has_waited = nullptr);

// Empties a small_vector, and gives up what it has on the heap.
template <typename Vector>
void free_storage(Vector& vector) {
    std::destroy_at(&vector);
    std::construct_at(&vector);
}

struct SelectSets {
    int count;
    fd_set* read;
    fd_set* write;
    fd_set* except;
};

// Some programs pass their descriptor limit with an ordinary fd_set, and are saved by the kernel
// stopping at the end of its descriptor table, which our high descriptors lengthen.
int safe_select_count(int count);

bool any_is_ours(const SelectSets& sets);

// If it waits itself, it stores the time that was left in `left`, if that is not null.
int select(const SelectSets& sets, const WaitLimits& limits, timeval* left, Attempt direct);

}  // namespace rs::process
