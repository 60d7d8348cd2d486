#include "core/stream/custody.hpp"

#include <fcntl.h>

#include "core/base/sys.hpp"
#include "core/guest/thread.hpp"

namespace rs::stream::custody {
namespace {

// Each possible offer has four bytes. It locks the first, and its release the second.
constexpr off_t first_offer = first_lock << 8;
constexpr off_t offer_size = 4;
constexpr off_t offers_size = offer_size << 32;
constexpr off_t strayed = first_offer - offer_size;

off_t own_offer(bool is_client) {
    return first_offer + (off_t{guest::process_id()} * 2 + (is_client ? 1 : 0)) * offer_size;
}

struct flock range(short type, off_t start, off_t length) {
    return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length, .l_pid = 0};
}

void mark(int fd, short type, off_t start, off_t length) {
    const struct flock lock = range(type, start, length);
    sys::call(SYS_fcntl, fd, F_OFD_SETLK, &lock);
}

}  // namespace

void offer(int fd, bool is_client) {
    mark(fd, F_UNLCK, first_offer, offers_size);
    mark(fd, F_RDLCK, own_offer(is_client), 1);
}

void release(int fd, bool is_client) {
    mark(fd, F_RDLCK, own_offer(is_client) + 1, 1);
}

// Asked in the process's name, since the description's own locks are not in its way.
std::optional<Offer> offer_on(int fd) {
    struct flock found = range(F_WRLCK, first_offer, offers_size);
    if (sys::call(SYS_fcntl, fd, F_GETLK, &found) < 0 || found.l_type != F_RDLCK ||
        found.l_start < first_offer || found.l_start % offer_size != 0) {
        return {};
    }
    const off_t number = (found.l_start - first_offer) / offer_size;
    return Offer{static_cast<pid_t>(number / 2), number % 2 != 0, found.l_len == 2};
}

void mark_strayed(int fd) {
    mark(fd, F_RDLCK, strayed, 1);
}

bool has_strayed(int fd) {
    struct flock found = range(F_WRLCK, strayed, 1);
    return sys::call(SYS_fcntl, fd, F_GETLK, &found) < 0 || found.l_type != F_UNLCK;
}

}  // namespace rs::stream::custody
