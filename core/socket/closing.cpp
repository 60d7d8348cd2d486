#include "core/socket/closing.hpp"

#include <algorithm>

#include "core/socket/socket.hpp"
#include "core/status/log.hpp"

namespace rs::closing {
namespace {

struct Entries {
    guest::Mutex mutex;  // a leaf
    std::vector<Socket*> sockets;
};

constinit guest::PerProcess<Entries> entries;

}  // namespace

void begin(Socket& socket) try {
    const guest::Lock lock(entries->mutex);
    entries->sockets.push_back(&socket);
} catch (const std::bad_alloc&) {
    status::log_info("an exit would miss a socket that is closing: memory is short");
}

void end(Socket& socket) {
    const guest::Lock lock(entries->mutex);
    std::vector<Socket*>& all = entries->sockets;
    const auto latest = std::find(all.rbegin(), all.rend(), &socket);
    if (latest != all.rend()) all.erase(std::next(latest).base());
}

[[gnu::hot]] std::vector<base::Ref<Socket>> sockets() {
    if (!entries.exists()) return {};
    const guest::Lock lock(entries->mutex);
    return {entries->sockets.begin(), entries->sockets.end()};
}

}  // namespace rs::closing
