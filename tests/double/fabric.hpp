// A strict, in-process stand-in for librdmacm and libibverbs, written from their manual pages.
//
// A thread plays the cards: it carries out work late, in seeded batches. Whatever the manuals
// forbid is recorded as a violation. docs/developer/contributing.md lists the rules.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace rs::test_double {

enum class Link : std::uint8_t { roce, iwarp, infiniband };
enum class Side : std::uint8_t { dialler, acceptor };

// One card with one port. Cards of one link type reach each other.
struct CardSpec {
    Link link = Link::roce;
    std::vector<std::string> addresses{};  // IPv4 or IPv6; the kernel need not know them
    std::uint32_t max_inline = 32;
    int max_queue_depth = 4096;
    int max_cq_depth = 1 << 16;
    ibv_mtu mtu = IBV_MTU_1024;
    int most_sends = 1 << 16;  // fewer than it reports, where a send takes several entries
    bool silent = false;       // a host without RDMA: its addresses resolve, and it never answers
};

struct Counts {
    std::uint64_t work_requests = 0;
    std::uint64_t bytes = 0;  // that reached a peer's memory
    std::uint64_t datagrams = 0;
    std::uint64_t datagrams_dropped = 0;
    std::uint64_t lid_routed_handles = 0;  // address handles with no GRH
    std::uint64_t route_queries = 0;       // calls of rdma_resolve_route
    std::uint64_t address_wait_ms = 0;     // the time-outs that miss_neighbour() has run out
    std::uint64_t paths_given = 0;         // accepted RDMA_OPTION_IB_PATH
    std::uint64_t fallible_calls = 0;
    std::uint64_t queue_pairs = 0;  // ever made
    std::uint64_t polls = 0;
    std::uint64_t requests = 0;          // calls of rdma_connect
    std::uint64_t marked_bytes = 0;      // of `bytes`, those with a traffic class
    std::uint64_t bytes_by_level[16]{};  // of `bytes`, those with each service level
    std::uint64_t vectors = 0;           // a bit for each completion vector that has been used
};

// Plugs the double into core/verbs, and gives it cards. One exists at a time.
class Fabric {
public:
    explicit Fabric(std::uint64_t seed);
    // Removes its cards.
    ~Fabric();
    Fabric(const Fabric&) = delete;
    Fabric& operator=(const Fabric&) = delete;

    // Returns the card's index.
    std::size_t add_card(const CardSpec& spec);
    // As `rdma link del` or a hot unplug does.
    void remove_card(std::size_t card);
    // As a bond's failover does: the card's listeners hear no more requests, and are told so.
    void fail_over(std::size_t card);
    // As a subnet manager may. Datagrams to the card's older queue pairs then vanish.
    void change_partition(std::size_t card);
    // As when the host's addresses change: each of the card's GIDs gets the next index.
    void move_gids(std::size_t card);
    // While its cable is out, a card's connections run out of retries and its datagrams vanish.
    void set_cable(std::size_t card, bool plugged);
    // As a firewall on one host would: that end's sends arrive and never complete, and the other's
    // wait. For the connections that exist.
    void deafen(Side side);
    // RoCE packets with more payload than this vanish, as at a switch with a small MTU.
    void limit_packets(std::size_t bytes, bool route_knows = false);
    // Loses the nth message from now that one CM sends to another.
    void lose_cm_message(std::uint64_t nth);
    // The next request for an address times out, as when the kernel misses the answer to ARP.
    void miss_neighbour();
    // An InfiniBand card has one GID. A RoCE card's first is its first IP address.
    [[nodiscard]] ibv_gid gid(std::size_t card) const;

    // Stops the cards from carrying out work requests, or lets them go on.
    void pause(bool paused);
    // Carries out all that has been posted, and that waits for nothing.
    void catch_up();
    // Stands for rdma-core 28 on a kernel that does not copy pinned pages at a fork.
    void use_old_system();
    // As RLIMIT_MEMLOCK does. Queues count too, at the sizes that mlx5 gives them.
    void limit_pinned_memory(std::size_t bytes, std::size_t page_size = 4096);
    // The nth call from now that allocates something fails with ENOMEM. 0 fails none.
    void fail_call(std::uint64_t nth);
    // The name of the call that was failed, or empty.
    [[nodiscard]] std::string failed_call() const;

    [[nodiscard]] Counts counts() const;
    [[nodiscard]] std::size_t pinned_bytes() const;
    // One line for each broken rule.
    [[nodiscard]] std::string violations() const;
    // What has been created and not destroyed, such as "qp=1 mr=2", or empty.
    [[nodiscard]] std::string live_objects() const;
};

}  // namespace rs::test_double
