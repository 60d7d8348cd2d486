#pragma once

#include <sys/socket.h>

#include <vector>

#include "core/guest/mapping.hpp"
#include "core/reactor/service.hpp"
#include "core/shm/layout.hpp"
#include "core/socket/lane.hpp"

namespace rs::shm {

// The process at the other end of a link.
struct PeerProcess {
    pid_t pid;
    uid_t user;
    std::uint64_t token;

    bool operator==(const PeerProcess&) const = default;
};

// Where a link reaches one of its lanes.
struct Port {
    std::atomic<bool> peer_gone{false};
    // Guarded by the link's lock.
    Listener* listener = nullptr;
    std::uint32_t slot = 0;
};

// What all the lanes between two processes share, so that a lane needs no descriptor: a Unix
// connection that wakes the peer and shows its death, and the bells that say which lane is meant.
// It closes with its last port.
class Link : public base::RefCounted, public base::ListNode<> {
public:
    enum class Bell : std::uint8_t { wake, attention };

    Link(std::uint64_t id, const PeerProcess& peer, unsigned side, guest::Mapping bells);

    // An open link to this process: with id 0, one that we offered; else that one, which it
    // offered.
    static base::Ref<Link> find(const PeerProcess& peer, std::uint64_t id);

    // Takes over the rendezvous connection. Returns 0 or -errno.
    int open(guest::Fd& socket);
    [[nodiscard]] std::uint64_t id() const { return id_; }

    // False if the link is full or has closed.
    bool add(Port& port);
    void listen(Port& port, Listener& listener);
    void remove(Port& port);

    void ring(std::uint32_t peer_slot, Bell bell);
    // Tells the ports now if the peer has gone.
    void check_peer();

private:
    Bells& bells_of(unsigned side) { return reinterpret_cast<Bells*>(memory_.data())[side]; }
    void answer();
    void send_byte();
    // Under the lock.
    void dispatch();
    void hang_up();

    const std::uint64_t id_;
    const PeerProcess peer_;
    const unsigned side_;
    guest::Mapping memory_;
    guest::Fd socket_;
    reactor::Watch watch_{*this, [this](std::uint32_t /*events*/) { answer(); }};
    reactor::Task retry_{*this, [this] {
                             const guest::Lock lock(mutex_);
                             if (!closed_) send_byte();
                         }};

    guest::Mutex mutex_;
    std::vector<Port*> ports_;
    std::vector<std::uint32_t> free_slots_;
    bool closed_ = false;
};

}  // namespace rs::shm
