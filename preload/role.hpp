// Whether the library takes part in this process. If it does not, every hook only calls the next
// definition, and no handler of ours is registered.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/status/reason.hpp"

namespace rs::preload {

enum class Role : std::uint8_t { undecided, bystander, participant };
inline constinit std::atomic<Role> role{Role::undecided};

// Never decides, so it may be called before libc is ready.
inline bool is_participant() {
    return role.load(std::memory_order_acquire) == Role::participant;
}

// From the settings and the other libraries. Returns is_participant().
[[gnu::cold]] bool decide_role();

inline bool takes_part() {
    const Role known = role.load(std::memory_order_acquire);
    return known == Role::undecided ? decide_role() : known == Role::participant;
}

// For the r* calls, which no rule governs.
void insist_on_taking_part();

// Tells rsocket-stat why this is a bystander.
void say_why_not(status::Reason reason);
// From now on it is a bystander, whose descriptors are all the kernel's.
void step_aside();

// What a participant sets up, each in the file of the hooks that it concerns.
void wrap_earlier_handlers();
void unwrap_handlers();
// This one calls malloc.
void follow_forks();

}  // namespace rs::preload
