// How the two ends of a TCP connection get a Unix connection to each other.
#pragma once

#include "core/guest/fd.hpp"
#include "core/shm/claims.hpp"
#include "core/shm/directory.hpp"
#include "core/socket/lane.hpp"

namespace rs::shm {

enum class Place : std::uint8_t {
    // This network namespace. Whichever end comes first listens on an abstract name that is made of
    // the two addresses, and the other dials it.
    here,
    directory,
};

// Whether the peer listens here. Three system calls.
bool peer_is_searching(const Endpoints& endpoints);

// Use it on the service thread.
class Rendezvous {
public:
    Rendezvous(const Endpoints& endpoints, Place place) : endpoints_(endpoints), place_(place) {}
    ~Rendezvous() { stop_listening(); }
    Rendezvous(const Rendezvous&) = delete;
    Rendezvous& operator=(const Rendezvous&) = delete;

    [[nodiscard]] Place place() const { return place_; }
    // Returns 0 if it has dialled, with `claims` showing our socket. After -EAGAIN it may be
    // listening, and wants another call soon if wants_retry(). -EBUSY: there is no room to listen.
    int meet(guest::Fd& connection, Claims& claims);
    [[nodiscard]] bool wants_retry() const { return !listener_ || place_ == Place::directory; }
    // In the directory: whether the peer turns out to be here, so that the next meet() goes there.
    // Stop watching the listener first.
    [[nodiscard]] bool should_move() const {
        return place_ == Place::directory && peer_is_searching(endpoints_);
    }
    void move_here();

    [[nodiscard]] const guest::Fd& listener() const { return listener_; }
    void stop_listening();

private:
    int dial(guest::Fd& connection, Claims& claims);
    int listen();

    const Endpoints& endpoints_;
    Place place_;
    guest::Fd listener_;
    Entry entry_;
};

}  // namespace rs::shm
