// Every occasion on which bytes must go back to the kernel.
#pragma once

#include <cstdint>

#include "core/status/reason.hpp"

namespace rs {

enum class Occasion : std::uint8_t {
    room_changes,   // an option is about to change how much TCP would take
    fork,           // the child will see the lane, but what it execs will not
    request,        // RSPRELOAD_RETURN, daemon(), or the off switch
    second_holder,  // a process related by fork uses it too
    vacate,         // the program needs our descriptors, or a single thread
    shut_write,
    shut_read,
    blind_holder,  // someone who cannot see the lane may use it: exec, stdio, splice, an option
    seal,          // we cannot see it either: a seccomp filter, kernel TLS, a disconnect
    close,
    exit,
    exec,  // with close-on-exec. The call may fail.
};

// For Description::evict() and leave(), which name a reason.
constexpr Occasion occasion_for(status::Reason reason) {
    switch (reason) {
        case status::Reason::requested:
        case status::Reason::switched_off:
            return Occasion::request;
        case status::Reason::shared_by_fork:
            return Occasion::second_holder;
        case status::Reason::single_thread:
        case status::Reason::no_descriptors:
            return Occasion::vacate;
        case status::Reason::seccomp:
            return Occasion::seal;
        default:
            return Occasion::blind_holder;
    }
}

}  // namespace rs
