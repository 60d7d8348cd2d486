#include "core/shm/claims.hpp"

#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <optional>

#include "core/base/local_name.hpp"
#include "core/base/random.hpp"
#include "core/guest/fdinfo.hpp"
#include "core/guest/small_file.hpp"

namespace rs::shm {
namespace {

constexpr std::uint64_t dialler_bit = 1ULL << 32;
constexpr std::uint64_t inode_mask = dialler_bit - 1;
// Far too short for the kernel to give out an inode's number again.
constexpr base::Duration reading_life = std::chrono::seconds(1);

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
    peers_sockets_.clear();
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

int Claims::check_peer(std::uint64_t inode) {
    if (!set_ || inode == 0) return -EACCES;
    const auto is_listed = [&] { return std::ranges::binary_search(peers_sockets_, inode); };
    if (base::now() - read_at_ < reading_life && is_listed()) return 0;
    if (const int result = read(); result < 0) return result;
    return is_listed() ? 0 : -EACCES;
}

int Claims::read() try {
    peers_sockets_.clear();
    read_at_ = base::now();
    std::vector<std::pair<std::uint64_t, std::uint64_t>> claims;  // inodes and their tags
    std::optional<std::uint64_t> open_end;
    const int result = guest::for_each_fdinfo_line(set_.get(), [&](std::string_view line) {
        const std::uint64_t tag = hex_after(line, "data:");
        if ((tag & ~inode_mask) != ((tag_ ^ dialler_bit) & ~inode_mask) ||
            hex_after(line, "sdev:") != socket_device_) {
            return;
        }
        const std::uint64_t inode = hex_after(line, "ino:");
        if (inode == (tag & inode_mask)) {
            open_end = tag;
        } else {
            claims.emplace_back(inode, tag);
        }
    });
    if (result < 0) return result;
    for (const auto& [inode, tag] : claims) {
        if (tag == open_end) peers_sockets_.push_back(inode);
    }
    std::ranges::sort(peers_sockets_);
    return 0;
} catch (const std::bad_alloc&) {
    peers_sockets_.clear();
    return -ENOMEM;
}

}  // namespace rs::shm
