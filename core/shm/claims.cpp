#include "core/shm/claims.hpp"

#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <optional>

#include "core/base/local_name.hpp"
#include "core/base/random.hpp"
#include "core/guest/fdinfo.hpp"
#include "core/guest/small_file.hpp"

namespace rs::shm {
namespace {

constexpr std::uint64_t dialler_bit = 1ULL << 32;
constexpr std::uint64_t inode_mask = dialler_bit - 1;

base::LocalName dialler_name(std::uint32_t number) {
    return base::LocalName("rspreload/from/%08x", number);
}

std::uint64_t hex_after(std::string_view line, std::string_view key) {
    return guest::number_after(line, key, 16).value_or(0);
}

}  // namespace

int Claims::create(int connection) {
    const std::uint32_t name = base::random_number() >> 33;
    int result = dialler_name(name).bind(connection);
    if (result == 0) result = set_.open([] { return sys::call(SYS_epoll_create1, EPOLL_CLOEXEC); });
    return result < 0 ? result : join(connection, name, true);
}

int Claims::adopt(guest::Fd set, int connection) {
    set_ = std::move(set);
    const base::LocalName peer = base::LocalName::of_peer(connection);
    const std::uint32_t name = hex_after(peer.text(), "from/");
    if (name >> 31 != 0 || peer.text() != dialler_name(name).text()) return -EACCES;
    // This also shows that it is an epoll set, whose text in /proc is all the kernel's.
    const int result = join(connection, name, false);
    return result == -EINVAL || result == -EBADF ? -EACCES : result;
}

int Claims::join(int connection, std::uint32_t name, bool as_dialler) {
    struct stat status {};
    sys::call(SYS_fstat, connection, &status);
    socket_device_ = minor(status.st_dev);
    tag_ = std::uint64_t{name} << 33 | (as_dialler ? dialler_bit : 0) | status.st_ino;
    return add(connection);
}

int Claims::add(int socket) const {
    epoll_event entry{EPOLLONESHOT, {.u64 = tag_}};
    const int result = sys::call_int(SYS_epoll_ctl, set_.get(), EPOLL_CTL_ADD, socket, &entry);
    return result == -EEXIST ? 0 : result;
}

void Claims::remove(int socket) const {
    if (set_) sys::call(SYS_epoll_ctl, set_.get(), EPOLL_CTL_DEL, socket, nullptr);
}

int Claims::check_peer(std::uint64_t inode) const {
    if (!set_ || inode == 0) return -EACCES;
    std::optional<std::uint64_t> claimed_by;
    std::optional<std::uint64_t> open_end;
    const int result = guest::for_each_fdinfo_line(set_.get(), [&](std::string_view line) {
        const std::uint64_t tag = hex_after(line, "data:");
        if ((tag & ~inode_mask) != ((tag_ ^ dialler_bit) & ~inode_mask) ||
            hex_after(line, "sdev:") != socket_device_) {
            return;
        }
        const std::uint64_t entry = hex_after(line, "ino:");
        if (entry == inode) claimed_by = tag;
        if (entry != inode && entry == (tag & inode_mask)) open_end = tag;
    });
    if (result < 0) return result;
    return claimed_by && claimed_by == open_end ? 0 : -EACCES;
}

}  // namespace rs::shm
