#include "core/process/passing.hpp"

#include <netinet/in.h>
#include <sys/stat.h>

#include <cstring>

#include "core/guest/filter.hpp"
#include "core/process/lifecycle.hpp"
#include "core/process/sockets.hpp"
#include "core/process/table.hpp"
#include "core/stream/custody.hpp"

namespace rs::process {
namespace {

// Calls visit(fd) until it returns false.
template <typename Visit>
bool for_each_right(const msghdr& message, Visit visit) {
    auto* header = const_cast<msghdr*>(&message);
    const auto* end =
        static_cast<const unsigned char*>(message.msg_control) + message.msg_controllen;
    for (cmsghdr* part = CMSG_FIRSTHDR(header); part != nullptr; part = CMSG_NXTHDR(header, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
        for (std::size_t at = CMSG_LEN(0); at + sizeof(int) <= part->cmsg_len; at += sizeof(int)) {
            const auto* place = reinterpret_cast<const unsigned char*>(part) + at;
            if (place + sizeof(int) > end) break;
            int fd = -1;
            std::memcpy(&fd, place, sizeof fd);
            if (!visit(fd)) return false;
        }
    }
    return true;
}

// The locks of any other file are the program's.
bool can_bear_marks(int fd) {
    int protocol = 0;
    struct stat status {};
    return !is_filtered() && sys::call(SYS_fstat, fd, &status) == 0 && S_ISSOCK(status.st_mode) &&
           guest::lanes_are_survivable() &&
           sys::get_option(fd, SOL_SOCKET, SO_PROTOCOL, protocol) == 0 && protocol == IPPROTO_TCP;
}

}  // namespace

void disown(int fd) {
    if (can_bear_marks(fd)) stream::custody::mark_strayed(fd);
}

bool let_go_of_rights(const msghdr& message) {
    return for_each_right(message, [](int fd) {
        // It may be a socket of the program that started this one.
        if (!is_ours(fd)) disown(fd);
        return let_go(fd, status::Reason::passed);
    });
}

void take_rights(int channel, const msghdr& message, int flags) {
    for_each_right(message, [&](int fd) {
        forget_closed(fd);
        ucred sender{};
        if ((flags & MSG_PEEK) != 0) {
            disown(fd);  // the next receive makes a second copy
        } else if (can_bear_marks(fd)) {
            const auto offer = stream::custody::offer_on(fd);
            // A process without the library may have passed it on, and kept a copy.
            if (offer && sys::get_option(channel, SOL_SOCKET, SO_PEERCRED, sender) == 0 &&
                sender.pid == offer->giver) {
                adopt_connection(fd, offer->is_client);
            }
        }
        return true;
    });
}

}  // namespace rs::process
