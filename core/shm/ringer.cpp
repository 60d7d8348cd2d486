#include "core/shm/ringer.hpp"

#include <sys/socket.h>

#include "core/base/sys.hpp"
#include "core/reactor/bell_set.hpp"

namespace rs::shm {

void Ringer::ring(unsigned bell, std::uint32_t peer_slot, Signal signal) {
    Chimes& chimes = peer_.chimes[bell];
    const std::uint32_t word = peer_slot / Chimes::slots_per_word;
    chimes.bits[word].fetch_or(
        1ULL << (peer_slot % Chimes::slots_per_word * 2 + static_cast<unsigned>(signal)));
    chimes.summary[word / 64].fetch_or(1ULL << word % 64);
    // Pairs with the peer, which changes the state before it takes the bits.
    if (chimes.state.exchange(reactor::Bell::rung) == reactor::Bell::unwatched) call(bell);
}

// Nobody rings again until this has been heard, so a shortage must not lose it. The link's own
// connection must stay open, and gets a byte.
void Ringer::call(unsigned bell) {
    if (bell == 0) service_called_ = base::now();
    const int socket = sockets_[bell].get();
    const long result = bell != 0
                            ? sys::call(SYS_shutdown, socket, SHUT_WR)
                            : sys::call(SYS_sendto, socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (result >= 0 || result == -EPIPE || result == -ECONNRESET || result == -EBADF) return;
    unsent_.fetch_or(1U << bell);
    retry_.post_after(std::chrono::milliseconds(1));
}

base::Time Ringer::silent_since() const {
    return peer_.chimes[0].state == reactor::Bell::rung ? service_called_.load() : base::never;
}

void Ringer::retry() {
    const guest::Lock lock(closing_);
    take_bits(unsent_, [this](unsigned bell) { call(bell); });
}

void Ringer::install(unsigned bell, guest::Fd socket) {
    if (sockets_[bell]) return;
    sockets_[bell] = std::move(socket);
    peer_.installed.fetch_or(1U << bell);
}

void Ringer::close() {
    const guest::Lock lock(closing_);
    retry_.cancel();
    for (guest::Fd& socket : sockets_) socket.reset();
}

}  // namespace rs::shm
