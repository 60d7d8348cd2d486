// Which of the processes that hold a socket may resend.
//
// A holder may be stopped on the very point of sending, so a lock will not do. The turn's number is
// in shared memory, as the length of a control message that every resend carries, and a holder
// gives the number that it knows as the size of its control buffer. Once the number has grown, the
// kernel refuses that holder's sends as malformed.
#pragma once

#include <sys/socket.h>

#include "core/socket/shared_lane.hpp"

namespace rs::stream {

// It never waits. A holder that runs keeps its turn, and one that is stopped or dead loses it.
class Turn {
public:
    // Unless it is `contested`, it is ours at no cost.
    Turn(int fd, SharedLane::Turns& turns, bool contested);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    // While it is, nobody else has sent since it was taken.
    [[nodiscard]] bool is_ours() const { return taken_ && current() == number_; }
    [[nodiscard]] unsigned number() const { return number_; }
    // For each send.
    [[nodiscard]] msghdr ticket() const;

private:
    [[nodiscard]] unsigned current() const;
    bool take();
    bool lock();

    int fd_;
    SharedLane::Turns& turns_;
    unsigned number_;
    bool locked_ = false;
    bool taken_;
};

}  // namespace rs::stream
