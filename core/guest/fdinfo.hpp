// What /proc says about a descriptor, also after the program has shut itself off from /proc.
//
// A descriptor of a directory there would lead out of a chroot. So one file is held open instead,
// fdinfo/N for a number N of our own, and the descriptor in question is put at N for the reading.
// The file describes the process that opened it, so it is of no use to a forked child.
#pragma once

#include <functional>
#include <string_view>

namespace rs::guest {

// Returns 0 or -errno, which is -ENOPKG if there is no /proc to ask.
int for_each_fdinfo_line(int fd, const std::function<void(std::string_view)>& visit);

// Before /proc goes out of reach. It takes two descriptors.
void hold_fdinfo_open();
void let_fdinfo_go();
// Before Linux 5.14, a process that has changed its user cannot open its own.
bool fdinfo_is_private();

}  // namespace rs::guest
