// What happens to sockets when the process forks, execs, exits or changes what it may do.
#pragma once

#include <linux/filter.h>

#include "core/status/reason.hpp"

namespace rs::process {

// Once, in a process that may have lanes.
void start_up();
// The process's first thread is ending. From then on, ours could keep the process alive.
void before_leader_ends();

void before_vfork();
void before_fork();
// Ahead of that, for a child that could not reach its parent's door.
void before_fork_to_other_network();
void after_fork_in_parent();
void after_fork_in_child();

// The descriptor is about to leave our sight. False if it cannot work there.
bool let_go(int fd, status::Reason reason);
// The same for every descriptor, now and from now on.
void let_go_of_everything(status::Reason reason);
// The program is about to install a seccomp filter, which is null for strict mode. Returns whether
// it is the first, and all descriptors now work without us.
bool before_filter(const sock_fprog* filter);

// Another program is about to inherit the descriptors that are not close-on-exec.
void before_spawn();
// It has them, or the call has failed.
void after_spawn();
// It is also about to replace this one, unless the call fails.
void before_exec();
void after_failed_exec();
void before_exit();
// The process is about to fork and exit at once.
void before_daemon();
void after_daemon();
// The soft limit on descriptors is about to be set.
void before_descriptor_limit(unsigned long limit);
// unshare() or setns(), with these CLONE_ flags.
void before_unshare(int flags);
// chroot() and its kin.
void before_losing_files();
// setuid() and its kin, which may also need a single thread.
void before_losing_rights();

// Returns the lanes and ends the service thread, if it can. Sockets may be promoted again.
void vacate(status::Reason reason);
// The same, and the lanes that it was forked with take up next to no room.
void shed_memory();
// After EMFILE: whether we have freed descriptors, so that the call is worth repeating.
bool make_room();

}  // namespace rs::process
