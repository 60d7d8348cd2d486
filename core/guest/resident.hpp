#pragma once

#include <cstdint>

#include "core/base/list.hpp"

namespace rs::guest {

// Something that holds the service thread or internal descriptors outside any socket: a cache, or
// a connection that is still flushing after its close. Enrol a static one when it first does.
class Resident : public base::ListNode<> {
public:
    enum class Occasion : std::uint8_t {
        exit,   // the process is about to exit or exec: deliver what the program has written
        vacate  // the program needs our descriptors or a single thread: drop what can be dropped
    };
    // Runs on a program thread with no lock held, after the sockets have been dealt with. May wait.
    virtual void settle(Occasion occasion) = 0;

protected:
    ~Resident() = default;
};

// Enrolling twice is harmless. A forked child starts with none, so keep them in a PerProcess.
void enrol(Resident& resident);
void settle_residents(Resident::Occasion occasion);

}  // namespace rs::guest
