// What a seccomp filter whose code we have seen would do to a system call.
#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>

#include <span>

namespace rs::guest {

// Whether it would kill the caller or raise SIGSYS. False for code that the kernel would refuse
// on the way there.
bool filter_kills(std::span<const sock_filter> code, const seccomp_data& call);

}  // namespace rs::guest
