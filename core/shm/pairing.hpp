// Whether the process that a search has met has the other end of the connection. Pairing the wrong
// ends would give one client another's bytes, so any doubt is a no.
#pragma once

#include <optional>

#include "core/shm/mirror.hpp"
#include "core/shm/rendezvous.hpp"
#include "core/shm/wire.hpp"

namespace rs::shm {

// Use it on the service thread. The int methods return 0 or -errno.
class Pairing {
public:
    Pairing(const Endpoints& endpoints, const Rendezvous& rendezvous);
    ~Pairing();
    Pairing(const Pairing&) = delete;
    Pairing& operator=(const Pairing&) = delete;

    // Fills in what the peer needs for its own check, in a hello or an offer.
    int describe(Message& greeting);
    // -EACCES for a stranger, -ENOTUNIQ for doubt, or -EAGAIN if it cannot tell yet.
    int check(const Message& greeting, Claims& claims);

private:
    int check_here(const Message& greeting, Claims& claims);
    int find(Mirror& mirror) const;
    int check_redirected(const base::Address& server, Claims& claims);
    int open_datagram_socket();
    int take_datagram(std::uint64_t nonce) const;

    const Endpoints& endpoints_;
    const Rendezvous& rendezvous_;
    const base::Time began_ = base::now();
    std::optional<Mirror> redirected_;  // as it was first seen
    guest::Fd datagrams_;
    std::uint16_t clients_datagram_port_ = 0;
};

}  // namespace rs::shm
