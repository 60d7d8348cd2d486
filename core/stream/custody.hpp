// What the holders of a connection tell one another, with no memory in common.
//
// A process that sends away a socket which it alone holds *offers* it. If it then closes it or
// exits, having given it to nobody else, it *releases* it, and the recipient is the only holder.
// The marks are locks of the open file description, far beyond any real offset, so they go where
// the socket goes.
#pragma once

#include <sys/types.h>

#include <optional>

namespace rs::stream::custody {

// These marks, and the turns of turn.hpp, all lie from here on.
inline constexpr off_t first_lock = off_t{0x7273} << 40;

struct Offer {
    pid_t giver;
    bool is_client;  // which the kernel does not tell
    bool released = false;
};

// Replaces any earlier offer.
void offer(int fd, bool is_client);
void release(int fd, bool is_client);
std::optional<Offer> offer_on(int fd);

// It has gone to a holder that nobody keeps track of. That is for good.
void mark_strayed(int fd);
bool has_strayed(int fd);

}  // namespace rs::stream::custody
