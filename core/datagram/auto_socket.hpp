// A datagram socket under the auto handshake.
//
// It is the kernel's until it is busy. Then it counts its peers, offers the CM's datagram service
// at its own port, and asks busy destinations for a lease on their queue pair. It becomes managed
// only once a peer has shown that it runs this library.
#pragma once

#include "core/datagram/backoff.hpp"
#include "core/datagram/datagram_socket.hpp"
#include "core/datagram/peer_table.hpp"
#include "core/datagram/probe.hpp"
#include "core/datagram/retained.hpp"
#include "core/ud/lookup.hpp"
#include "core/ud/responder.hpp"

namespace rs::datagram {

class AutoSocket final : public DatagramSocket {
public:
    // With a `bar`, it stays on the kernel for that reason.
    AutoSocket(int fd, int domain, const config::Policy& policy, status::Reason bar);

    int connect(int fd, const sockaddr* address, socklen_t length) override;
    int shutdown(int fd, int how) override;
    int set_option(int fd, int level, int name, const void* value, socklen_t length) override;
    int ioctl(int fd, unsigned long request, void* argument) override;
    void status_flags_changed(int flags) override;
    void count_traffic(Direction direction, std::size_t bytes, const sockaddr* peer,
                       socklen_t length) override;
    void evict(status::Reason reason) override;
    bool leave(status::Reason reason) override;
    void process_spawning() override;
    void inherit(int backlog) override;
    [[nodiscard]] bool has_kernel_path() const override { return true; }

private:
    // Marks a use without reading the clock. The next tend() puts its own time in its place, so a
    // late tend() does not make a busy socket look idle.
    static constexpr base::Time since_last_tend = base::never;
    // Longer than a time slice.
    static constexpr auto review_period = std::chrono::milliseconds(25);

    using Kind = ud::LeaseHeader::Kind;

    // Our right to send to a peer's queue pair. When it ends, what answers a recall stays.
    struct Lease {
        void end() {
            held = false;
            max_message = passed = 0;
            kernel_before = ud::LeaseHeader::uncounted;
            probe = {};
            cleared = fenced;
            fencers = 0;
        }

        ud::Route route;
        std::uint64_t ticket = 0;
        std::uint32_t queue_pair = 0;
        bool held = false;
        base::Time expires_at{};
        std::size_t tried = 0;        // the largest trial
        std::size_t passed = 0;       // the largest trial to pass since the last answer
        std::size_t max_message = 0;  // or since the one before
        std::uint16_t kernel_before = ud::LeaseHeader::uncounted;
        Probe probe;
        std::uint32_t sequence = 0;      // of the next datagram
        std::uint32_t after_kernel = 0;  // of the first since one went through the kernel
        std::uint32_t fenced = 0;        // of the first since the last fence
        std::uint32_t cleared = 0;       // and since the last that was answered
        unsigned fencers = 0;  // threads that wait for that, and whose datagrams come next
        base::Time used_at{};
        bool leaving = false;                     // and not yet answered
        std::optional<ud::LeaseHeader> recalled;  // to be answered after this batch
    };
    // A peer's right to send to ours.
    struct Grant {
        ud::Route route;  // for revoking it
        base::Ref<ud::Lookup> lookup;
        std::uint64_t ticket = 0;
        std::uint32_t queue_pair = 0;
        base::Time granted_at{};
        base::Time expires_at{};
        // Less those that the program has read since its last UD message, how many of its
        // datagrams the kernel has that the next such message will not count.
        std::int64_t kernel_balance = 0;
        std::uint32_t sequence = 0;  // of the next datagram
        std::uint32_t fenced = 0;    // of the first since the last fence that was cleared
        bool revoked = false;
        bool left = false;                      // its holder's next request is a new socket's
        std::optional<base::Time> recalled_at;  // until it is answered
        ud::LeaseHeader recall;                 // which is repeated meanwhile
        base::Time repeats_at{};
    };
    struct Peer {
        [[nodiscard]] bool in_use() const {
            return lookup || lease.held || grant.expires_at != base::Time();
        }

        base::Address address;
        base::Address local;  // ours, once a device with UD is known to serve it
        std::uint64_t calls = 0;
        std::uint64_t sends = 0;
        bool sent_since_asking = false;
        base::Time asked_at{};
        base::Time seen_at{};
        base::Time heard_at{};                 // through the kernel socket
        std::optional<base::Time> stalled_at;  // from a recall until its next lease
        Backoff<500, 8'000> placing;
        Backoff<10, 16'000> asking;
        Backoff<250, 16'000> mixing;  // of UD and UDP
        base::Time mixed_at{};
        base::Ref<ud::Lookup> lookup;
        Lease lease;
        Grant grant;
    };
    // What it has while it is not dormant.
    struct Activity {
        explicit Activity(std::uint64_t seed) : peers(seed) {}

        PeerTable<Peer> peers;
        std::vector<base::Ref<ud::Responder>> responders;  // the service thread's
        base::Time clock = base::now();                    // as of the last tend()
        base::Time started_at = clock;
        base::Time used_at = clock;
        base::Time managed_until{};
        status::Reason reason = status::Reason::below_threshold;
        status::Reason obstacle =
            status::Reason::none;  // our own, which matters more than a peer's
        bool unserved = false;     // a busy peer has turned out to be beyond UD's reach
        bool anonymous = false;    // the program reads without asking for the source
        bool reachable = false;    // it offers the datagram service, so a peer can ask for a lease
        Backoff<500, 30'000> learning_sources;
        Retained retained;
        base::Time reviewed_at{};
        bool recalled = false;  // some lease is
    };

    // auto_socket.cpp: when to start and stop.
    [[nodiscard]] std::uint32_t threshold() const;
    [[nodiscard]] std::uint32_t peer_threshold() const;
    void review(const base::Address& peer);
    // Why the rule for this peer keeps its datagrams on the kernel, if it does.
    [[nodiscard]] status::Reason refusal_of(const base::Address& peer, std::uint16_t own_port,
                                            bool is_near) const;
    status::Reason start(const base::Address& peer);
    void settle_backlogs(status::Reason reason);  // with no lock held
    void bar(status::Reason reason);
    status::Reason manage();
    void unmanage();
    void on_dormant() override;
    void on_connected() override;
    void forget_parent() override;
    void meet_owner() override;
    void follow_backlog();

    // auto_data.cpp: the program's datagrams.
    Peer* count(const base::Address& address);
    void count_sent(Peer& peer);
    ssize_t try_send(Cursor& data, const msghdr& message, int flags, std::size_t done) override;
    ssize_t try_receive(Cursor& data, msghdr& message, int flags, std::size_t done) override;
    ssize_t send_to_kernel(const msghdr& message, int flags);
    bool admit(ud::Message& message) override;
    ssize_t receive_from_kernel(Cursor& data, msghdr& message, int flags,
                                base::Address& source) override;
    int kernel_queued() override;
    void learn_sources();
    bool heard(const base::Address& source, bool awaited) override;

    // auto_peers.cpp: on the service thread. Those that take no Peer take the lock themselves.
    void tend() override;
    std::vector<base::Address> tend_peers();
    void expire(Peer& peer);
    void conclude();
    void place(const base::Address& address);
    ud::Responder* responder_at(const base::Address& local);
    status::Reason offer_service(const base::Address& local);
    status::Reason prepare_port(const base::Address& local, base::Ref<ud::QueuePair>& port);
    status::Reason find_or_add_port(const base::Address& local, base::Ref<ud::QueuePair>& port);

    // auto_leases.cpp: likewise.
    void ask(Peer& peer);
    void on_answer(ud::Lookup& lookup, const ud::Lookup::Result& result);
    ud::Responder::Answer on_question(const base::Address& local, const base::Address& host,
                                      ud::Bytes question);
    ud::LeaseReply::Verdict consider(const base::Address& source, std::uint16_t target_port);
    bool grant(Peer& peer, const ud::QueuePair& port, std::uint32_t queue_pair);
    bool must_catch_up(const Peer& peer);
    void on_way_back(ud::Lookup& lookup, const ud::Lookup::Result& result);
    void take_lease(Peer& peer, const ud::LeaseReply& reply, std::uint32_t queue_pair,
                    ud::Route route);
    static void send_trials(const Lease& lease);

    // auto_fences.cpp: under the lock.
    // `is_unfit` if it is the datagram that needs UDP, and not the state of the lease.
    // It lets go of the lock meanwhile, and returns the peer if it is still known.
    Peer* fence(Peer* peer, base::Time now, bool is_unfit);
    void on_fence(Peer& peer, std::uint32_t end);

    // auto_recalls.cpp: under the lock, but for before_close().
    void before_close() override;
    void dismiss_peers(status::Reason reason) override;
    void repeat_recalls();
    bool awaits_peers() override;
    static void give_up_recall(Grant& grant);
    void stop_awaiting_peers() override;
    void review_backlog();
    void pause(Peer& peer);
    void revoke(Grant& grant, Kind how);
    void await_resend(Grant& grant);
    void drop(std::uint64_t ticket, std::uint32_t sequence, std::uint32_t count);
    void thaw();
    void on_holders_word(Peer& peer, const ud::LeaseHeader& header, std::size_t size);
    void on_resent(const ud::LeaseHeader& header);
    void on_granters_word(const ud::LeaseHeader& header);
    void note_recall(Lease& lease, const ud::LeaseHeader& recall);
    void after_admitting() override;
    void resend(Peer& peer, const ud::LeaseHeader& recall);

    // Dormant, these two are all that a call touches, and a lost count does no harm.
    std::atomic<std::uint32_t> calls_until_review_;
    std::atomic<bool> counts_peers_{false};
    status::Reason bar_;
    // Why the last activity gave up. It holds until the next has placed a peer.
    status::Reason refusal_ = status::Reason::below_threshold;
    bool bar_published_ = false;
    bool corked_ = false;
    Backoff<100, 30'000> starting_;
    std::unique_ptr<Activity> activity_;
};

}  // namespace rs::datagram
