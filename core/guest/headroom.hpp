// Where memory is short TCP holds its senders back, but for our pages the kernel would kill.
// So the library looks before it takes what a program may need.
#pragma once

#include <cstddef>

namespace rs::guest {

// Whether the machine and the process's cgroups can spare that much, which the caller then takes.
bool can_spare_memory(std::size_t size);
// False if the library's thread would double this process's tasks, in a cgroup that is short of
// them.
bool can_spare_thread();

}  // namespace rs::guest
