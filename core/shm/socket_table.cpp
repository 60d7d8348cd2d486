#include "core/shm/socket_table.hpp"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "core/base/tcp.hpp"
#include "core/guest/small_file.hpp"

namespace rs::shm {
namespace {

void put_key(std::uint32_t* key, const base::Address& address) {
    std::ranges::copy(address.as_v6().s6_addr32, key);
    key[4] = address.port();
}

// The kernel prints an address as words in host order, and then the port.
// NOLINTBEGIN(cert-err34-c)
void parse_key(std::uint32_t* key, const char* text) {
    if (std::strlen(text) > 13) {
        std::sscanf(text, "%8x%8x%8x%8x:%x", key, key + 1, key + 2, key + 3, key + 4);
    } else {
        key[2] = htonl(0xffff);
        std::sscanf(text, "%8x:%x", key + 3, key + 4);
    }
}

}  // namespace

void SocketTable::add(std::string_view line) {
    char text[256]{};
    line.copy(text, sizeof text - 1);
    char own[40];
    char other[40];
    unsigned state = 0;
    Row row{};
    if (std::sscanf(text, "%*s %39s %39s %x %*x:%x %*s %*s %*s %*s %" SCNu64, own, other, &state,
                    &row.socket.unread, &row.socket.inode) != 5 ||
        state != base::tcp_state::established) {
        return;
    }
    parse_key(row.key.data(), own);
    parse_key(row.key.data() + 5, other);
    rows_.push_back(row);
}
// NOLINTEND(cert-err34-c)

int SocketTable::find(const base::Address& local, const base::Address& peer, base::Time since,
                      Mirror& mirror) {
    Key key{};
    put_key(key.data(), peer);
    put_key(key.data() + 5, local);
    const auto look = [&] {
        const auto found = std::ranges::lower_bound(rows_, key, {}, &Row::key);
        if (found == rows_.end() || found->key != key) return false;
        mirror = found->socket;
        return mirror.inode != 0;
    };
    if (read_at_ >= since && look()) return 0;
    clear();
    read_at_ = base::now();
    for (const char* path : {"/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"})
        guest::for_each_line(path, [this](std::string_view line) { add(line); });
    std::ranges::sort(rows_, {}, &Row::key);
    return look() ? 0 : -ENOENT;
}

}  // namespace rs::shm
