#pragma once

#include "core/guest/fd.hpp"
#include "core/reactor/service.hpp"
#include "core/shm/layout.hpp"

namespace rs::shm {

// A link's sockets towards the peer's bells. The first is the link's own connection.
class Ringer {
public:
    Ringer(base::RefCounted& link, LinkEnd& peer)
        : peer_(peer), retry_(link, [this] { retry(); }) {}

    // With no lock, while the caller has a port on the link.
    void ring(unsigned bell, std::uint32_t peer_slot, Signal signal);

    // Since when the peer's service thread has left a call unanswered, or base::never.
    [[nodiscard]] base::Time silent_since() const;

    // The rest runs under the link's lock.
    [[nodiscard]] int connection() const { return sockets_[0].get(); }
    // Ignores a bell that it has already.
    void install(unsigned bell, guest::Fd socket);
    void close();

private:
    void call(unsigned bell);
    void retry();

    LinkEnd& peer_;
    guest::Fd sockets_[LinkEnd::most_bells];
    guest::Mutex closing_;  // keeps the sockets open for a retry
    std::atomic<std::uint32_t> unsent_{0};
    std::atomic<base::Time> service_called_{base::never};
    reactor::Task retry_;
};

}  // namespace rs::shm
