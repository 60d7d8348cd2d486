// A datagram socket that speaks rdma-core's protocol.
//
// Every UDP packet carries a header with its sender's queue pair, and is answered with the
// receiver's. Once the path to a peer is known, datagrams go by UD. The socket is always managed.
#pragma once

#include "core/datagram/backoff.hpp"
#include "core/datagram/datagram_socket.hpp"
#include "core/datagram/peer_table.hpp"
#include "core/datagram/probe.hpp"
#include "core/ud/lookup.hpp"

namespace rs::datagram {

class NativeSocket final : public DatagramSocket {
public:
    NativeSocket(int fd, int domain, const config::Policy& policy);

    int set_option(int fd, int level, int name, const void* value, socklen_t length) override;
    bool leave(status::Reason reason) override;
    void process_spawning() override;

private:
    struct Peer {
        [[nodiscard]] bool in_use() const { return lookup || route.usable(); }

        base::Address address;
        base::Address local;
        std::uint64_t calls = 0;
        std::uint32_t queue_pair = ud::UdpHeader::no_queue_pair;
        base::Time announced_at{};  // when its last UDP header came
        base::Time seen_at{};
        Backoff<250, 16'000> resolving;
        base::Ref<ud::Lookup> lookup;
        ud::Route route;
        base::Marking marking;  // of those two
        Probe probe;
        bool answers_trials = false;
        bool sent_by_udp = false;  // since our last datagram by UD
        base::Time tried_at{};
        base::Time small_passed_at{};
        base::Time full_passed_at{};
        unsigned kernel_seen = 0;  // since its last UD message
    };
    // A local address that has no queue pair, and when to try it again.
    struct Refusal {
        base::Address local;
        Backoff<500, 30'000> opening;
    };
    struct Activity {
        explicit Activity(std::uint64_t seed) : peers(seed) {}

        PeerTable<Peer> peers;
        std::array<Refusal, 4> refusals;
        std::size_t next_refusal = 0;
        base::Time clock = base::now();  // as of the last tend() or UDP packet
        base::Time received_at{};        // by UD
        unsigned lookups = 0;
        status::Reason reason = status::Reason::peer_silent;
    };
    using Packet = std::array<std::byte, ud::UdpHeader::max_packet>;

    // native_socket.cpp: the program's datagrams.
    ssize_t try_send(Cursor& data, const msghdr& message, int flags, std::size_t done) override;
    ssize_t send_by_ud(Peer& peer, const Cursor& data);
    ssize_t send_by_udp(const base::Address& target, Cursor data, const msghdr& message, int flags);
    ssize_t next_packet(Packet& packet, msghdr& message, int flags, base::Address& source);
    ssize_t receive_from_kernel(Cursor& data, msghdr& message, int flags,
                                base::Address& source) override;
    std::uint32_t kernel_state() override;
    int kernel_queued() override { return next_size_.value_or(0); }
    void keep_error(ssize_t result) override;
    void on_kernel_event(std::uint32_t events) override;
    bool admit(ud::Message& message) override;
    bool heard(const base::Address& source, bool awaited) override;
    void forget_parent() override;
    void before_close() override;

    // native_peers.cpp. All but tend() and on_path() are called under the lock.
    bool start();
    Peer* meet(const base::Address& address);
    ud::QueuePair* port_for(const Peer& peer);
    status::Reason add_port(const base::Address& local);
    // The largest message that UD is known to carry to it. 0 if it is not reached.
    static std::size_t proven_size(const Peer& peer, base::Time now);
    void try_path(Peer& peer);
    void on_header(const base::Address& source, const ud::UdpHeader& header);
    void announce(const Peer& peer, std::uint32_t queue_pair, ud::Trial trial = ud::Trial::offered);
    void resolve(Peer& peer);
    void follow_marking();
    void on_path(ud::Lookup& lookup, const ud::Lookup::Result& result);
    void tend() override;
    void dismiss_peers(status::Reason reason) override;
    void on_dormant() override;
    void on_connected() override;

    std::unique_ptr<Activity> activity_;
    std::optional<int> next_size_;  // of the kernel's next datagram, once it has been answered
    bool has_sent_ = false;
};

}  // namespace rs::datagram
