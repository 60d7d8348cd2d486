// Descriptors that are sent and received with SCM_RIGHTS.
#pragma once

#include <sys/socket.h>

namespace rs::process {

// Before `message` is sent. False if one of its descriptors cannot work elsewhere.
bool let_go_of_rights(const msghdr& message);
// Before recvmsg: gives up our descriptors, if those that may come would not fit.
void make_room_for_rights(int channel, const msghdr* message);
// After recvmsg has filled in `message` from `channel`: adopts the connections that are on offer.
void take_rights(int channel, const msghdr& message, int flags);
// Whoever gets `fd` now can never be accounted for.
void disown(int fd);

}  // namespace rs::process
