#include "core/process/passing.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/stat.h>

#include <algorithm>
#include <boost/container/static_vector.hpp>
#include <cstring>

#include "core/guest/filter.hpp"
#include "core/process/arguments.hpp"
#include "core/process/lifecycle.hpp"
#include "core/process/sockets.hpp"
#include "core/process/table.hpp"
#include "core/stream/custody.hpp"

namespace rs::process {
namespace {

// Room is made for this many in one message. Buffers are often much larger than their use.
constexpr std::size_t most_rights = 16;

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

bool has_free_numbers(int fd, int count) {
    const guest::DescriptorCreation creation;
    boost::container::static_vector<int, most_rights> copies;
    for (int copy = 0; std::ssize(copies) < count; copies.push_back(copy)) {
        copy = sys::call_int(SYS_fcntl, fd, F_DUPFD_CLOEXEC, 0);
        if (copy < 0) break;
    }
    for (const int copy : copies) sys::call(SYS_close, copy);
    return std::ssize(copies) == count;
}

}  // namespace

void disown(int fd) {
    if (!can_bear_marks(fd)) return;
    int listens = 0;
    sys::get_option(fd, SOL_SOCKET, SO_ACCEPTCONN, listens);
    if (listens == 0) stream::custody::mark_strayed(fd);
}

bool let_go_of_rights(const msghdr& message) {
    return for_each_right(message, [](int fd) {
        // It may be a socket of the program that started this one.
        if (!is_ours(fd)) disown(fd);
        return let_go(fd, status::Reason::passed);
    });
}

// The kernel drops those for which there is no number, so this cannot wait for an EMFILE.
void make_room_for_rights(int channel, const msghdr* message) {
    const int ours = guest::next_internal(0);
    if (ours < 0 || guest::this_thread.foreign_depth != 0 || is_filtered() ||
        !is_readable(message, Direction::receive) ||
        message->msg_controllen < CMSG_LEN(sizeof(int))) {
        return;
    }
    const auto wanted = static_cast<int>(
        std::min((message->msg_controllen - CMSG_LEN(0)) / sizeof(int), most_rights));
    // Numbers are given out from the lowest, so this one tells whether they are running out.
    if (ours >= wanted && sys::call(SYS_fcntl, ours - wanted, F_GETFD) == -EBADF) return;
    int domain = 0;
    sys::get_option(channel, SOL_SOCKET, SO_DOMAIN, domain);
    if (domain == AF_UNIX && !has_free_numbers(channel, wanted)) make_room();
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
