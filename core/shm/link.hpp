#pragma once

#include <sys/socket.h>

#include <vector>

#include "core/guest/mapping.hpp"
#include "core/reactor/bell_set.hpp"
#include "core/reactor/metronome.hpp"
#include "core/shm/claims.hpp"
#include "core/shm/layout.hpp"
#include "core/shm/mirror.hpp"
#include "core/shm/ring.hpp"
#include "core/shm/ringer.hpp"
#include "core/socket/lane.hpp"

namespace rs::shm {

// The process at the other end of a link.
struct PeerProcess {
    pid_t pid;  // 0 if it is in a pid namespace that we cannot see
    uid_t user;
    std::uint64_t token;

    bool operator==(const PeerProcess&) const = default;
};

// A lane's memory, and its place on a link. After the lane it may stay there, as a spare.
struct Port final : base::RefCounted {
    explicit Port(guest::Mapping lane_memory) : memory(std::move(lane_memory)) {}
    [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(memory.data()); }

    guest::Mapping memory;
    Pages pages;  // of the rings that this end writes
    base::Time next_trim{};
    std::atomic<bool> peer_gone{false};
    // Guarded by the link's lock.
    Listener* listener = nullptr;
    std::uint32_t slot = 0;
    bool is_stale = false;  // a spare that has lain unused for a whole period
};

struct Open;
struct Warm;

// What all the lanes between two processes share, so that a lane needs no descriptor: a Unix
// connection that reaches the peer's service thread and shows its death, bells that reach its
// waiters, and spare lanes. It closes with its last port.
class Link final : public base::RefCounted,
                   public base::ListNode<Open>,
                   public base::ListNode<Warm> {
public:
    Link(std::uint64_t id, const PeerProcess& peer, unsigned side, guest::Mapping memory);
    ~Link() override;

    // Takes over the rendezvous connection and its claims. Returns 0 or -errno.
    int open(guest::Fd& socket, Claims& claims);
    [[nodiscard]] std::uint64_t id() const { return id_; }
    [[nodiscard]] const PeerProcess& peer() const { return peer_; }
    [[nodiscard]] unsigned side() const { return side_; }
    [[nodiscard]] LinkEnd& own_end() const { return ends()[side_]; }
    [[nodiscard]] LinkEnd& peer_end() const { return ends()[1 - side_]; }

    // False if the link is full or has closed.
    bool add(Port& port);
    void listen(Port& port, Listener& listener);
    void remove(Port& port);
    // Spares count too.
    [[nodiscard]] std::size_t port_count() const { return port_count_; }

    // For a spare lane, each end shows that it holds its TCP socket.
    bool show(int socket);
    void stop_showing(int socket);
    bool peer_holds(const Mirror& mirror);

    // In place of remove(), if nobody but the two processes has seen the port's memory.
    void keep_spare(base::Ref<Port> port);
    // A blank port: a spare that the peer has released too, or else a new one, which it is sent.
    base::Ref<Port> claim_spare();
    // The one that the peer has claimed. Both are empty on failure.
    base::Ref<Port> take_spare(std::uint32_t peer_slot);
    void drop_spares() { expire_spares(true); }

    // The number by which the peer reaches this set. Bell 0 reaches the service thread, and stands
    // in while there is no other.
    unsigned bell_for(reactor::BellSet& set);
    // A peer that has no slot yet will look when it has.
    void ring(unsigned bell, const Port& port, Signal signal) {
        const std::uint32_t slot = port.header().slots[1 - side_] - 1;
        if (slot < Chimes::slots) ringer_.ring(bell, slot, signal);
    }
    [[nodiscard]] base::Time silent_since() const { return ringer_.silent_since(); }
    // Tells the ports now if the peer has gone.
    void check_peer();

private:
    class OwnBell;

    [[nodiscard]] LinkEnd* ends() const { return reinterpret_cast<LinkEnd*>(memory_.data()); }
    void on_readable();
    base::Ref<Port> send_new_port();
    void expire_spares(bool all);
    // Under the lock.
    int receive();
    void dispatch(unsigned bell);
    bool take_slot(Port& port);
    void stay_warm();
    void free_slot(Port& port);
    void hang_up();
    unsigned assign_bell(reactor::BellSet& set);

    const std::uint64_t id_;
    const PeerProcess peer_;
    const unsigned side_;
    guest::Mapping memory_;
    Ringer ringer_;
    reactor::Watch watch_{*this, [this](std::uint32_t /*events*/) { on_readable(); }};
    reactor::Metronome::Beat expiry_{*this, [this] { expire_spares(false); }};

    guest::Mutex mutex_;
    Claims claims_;
    std::vector<Port*> ports_;
    std::vector<std::uint32_t> free_slots_;
    std::vector<base::Ref<Port>> spares_;  // the latest last
    // Only ever set once, until the link closes.
    base::Ref<OwnBell> bells_[LinkEnd::most_bells];
    std::atomic<reactor::BellSet*> bell_sets_[LinkEnd::most_bells]{};
    std::atomic<unsigned> bell_count_{1};
    std::atomic<std::size_t> port_count_{0};
    bool was_used_ = false;  // a lane has come or gone in this period
    bool closed_ = false;
};

}  // namespace rs::shm
