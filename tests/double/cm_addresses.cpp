// Binding, listening, and resolving addresses and routes.
#include <infiniband/ib.h>

#include <algorithm>
#include <cstring>

#include "tests/double/calls.hpp"
#include "tests/double/world.hpp"

namespace rs::test_double {
namespace {

using State = Id::State;

constexpr std::uint32_t usable_path =
    IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;

sockaddr_storage stored(const sockaddr* address) {
    sockaddr_storage copy{};
    const int family = address->sa_family;
    const std::size_t ip_size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(&copy, address, family == AF_IB ? sizeof(sockaddr_ib) : ip_size);
    return copy;
}

sockaddr_ib as_ib(const sockaddr_storage& address) {
    sockaddr_ib copy{};
    std::memcpy(&copy, &address, sizeof copy);
    return copy;
}

base::Address as_ip(const sockaddr_storage& address) {
    return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

bool is_any(const sockaddr_storage& address) {
    const sockaddr_ib ib = as_ib(address);
    return address.ss_family == AF_IB ? ib_addr_any(&ib.sib_addr) != 0 : as_ip(address).is_any();
}

bool same_host(const sockaddr_storage& a, const sockaddr_storage& b) {
    if (a.ss_family != b.ss_family) return false;
    if (a.ss_family != AF_IB) return as_ip(a).same_host(as_ip(b));
    const sockaddr_ib first = as_ib(a);
    const sockaddr_ib second = as_ib(b);
    return ib_addr_cmp(&first.sib_addr, &second.sib_addr) == 0;
}

void set_port(Id& id, std::uint16_t port) {
    id.port = port;
    sockaddr_storage& address = id.route.addr.src_storage;
    if (address.ss_family != AF_IB) {
        id.route.addr.src_sin.sin_port = htons(port);
        return;
    }
    sockaddr_ib ib = as_ib(address);
    ib.sib_sid = htobe64(std::uint64_t{id.ps} << 16 | port);
    ib.sib_sid_mask = ~std::uint64_t{0};
    std::memcpy(&address, &ib, sizeof ib);
}

// The card's addresses of one family. Only InfiniBand ports have AF_IB ones.
std::vector<sockaddr_storage> addresses_of(const Card& card, int family) {
    std::vector<sockaddr_storage> all;
    if (family == AF_IB && card.is(Link::infiniband)) {
        sockaddr_ib ib{};
        ib.sib_family = AF_IB;
        ib.sib_pkey = 0xffff;
        std::memcpy(&ib.sib_addr, &card.default_gid(), sizeof ib.sib_addr);
        all.push_back(stored(reinterpret_cast<const sockaddr*>(&ib)));
    }
    for (const base::Address& address : card.addresses) {
        if (address.family() == family) all.push_back(stored(address.get()));
    }
    return all;
}

Card* card_with(const sockaddr_storage& address) {
    for (Card* card : world().cards) {
        for (const sockaddr_storage& own : addresses_of(*card, address.ss_family)) {
            if (!card->removed && same_host(own, address)) return card;
        }
    }
    return nullptr;
}

bool covers(const Id& id, const sockaddr_storage& address) {
    const sockaddr_storage& own = id.route.addr.src_storage;
    // The kernel takes a loopback address for the wildcard.
    const bool loopback = id.card == nullptr && as_ip(own).is_loopback();
    if (!is_any(own) && !loopback) return same_host(own, address);
    return own.ss_family == address.ss_family ||
           (own.ss_family == AF_INET6 && address.ss_family == AF_INET && !id.one_family);
}

bool port_taken(const Id& id, std::uint16_t port, bool may_share) {
    return world().ids.find_if([&](const Id& other) {
        if (&other == &id || !other.owns_port || other.ps != id.ps || other.port != port) {
            return false;
        }
        if (may_share && other.reuse_address && other.state != State::listening) return false;
        return covers(other, id.route.addr.src_storage) || covers(id, other.route.addr.src_storage);
    }) != nullptr;
}

int bind(const Call& call, Id& id, const sockaddr_storage& address) {
    const int family = address.ss_family;
    if (family != AF_INET && family != AF_INET6 && family != AF_IB) return fail(EAFNOSUPPORT);
    if (!call.require(id.state == State::idle, "the id is bound")) return fail(EINVAL);
    Card* card = card_with(address);
    if (card != nullptr && card->spec.silent) return fail(ENODEV);
    // A loopback address binds, to no device.
    if (card == nullptr && !is_any(address) && (family == AF_IB || !as_ip(address).is_loopback())) {
        return fail(ENODEV);
    }
    id.route.addr.src_storage = address;
    std::uint16_t port = port_of(address);
    if (port != 0 && port < 1024) return fail(EACCES);
    if (port != 0 && port_taken(id, port, id.reuse_address)) return fail(EADDRINUSE);
    // Below the kernel's ephemeral ports, which tests go on to listen at.
    while (port == 0 || (port_of(address) == 0 && port_taken(id, port, false))) {
        port = static_cast<std::uint16_t>(20000 + world().below(10000));
    }
    set_port(id, port);
    id.owns_port = true;
    id.state = State::bound;
    if (card != nullptr) {
        attach(id, *card);
        id.verbs = &card->cm_context;
    }
    return 0;
}

// Gives an unbound id the first other card that reaches `remote`, or else `remote` itself.
bool choose_source(Id& id, Card& remote) {
    const int family = id.route.addr.dst_addr.sa_family;
    const std::vector<Card*>& cards = world().cards;
    const auto other = std::find_if(cards.begin(), cards.end(), [&](const Card* card) {
        return card != &remote && !card->removed && !card->spec.silent &&
               card->spec.link == remote.spec.link && !addresses_of(*card, family).empty();
    });
    Card& card = other != cards.end() ? **other : remote;
    if (card.spec.silent) return false;
    const std::vector<sockaddr_storage> own = addresses_of(card, family);
    const bool loopback = as_ip(id.route.addr.dst_storage).is_loopback();
    const auto alike = std::find_if(own.begin(), own.end(), [loopback](const auto& address) {
        return as_ip(address).is_loopback() == loopback;
    });
    id.route.addr.src_storage = alike != own.end() ? *alike : own.front();
    set_port(id, id.port);
    attach(id, card);
    return true;
}

void finish_resolving(Id& id) {
    Card* remote = card_with(id.route.addr.dst_storage);
    if (remote == nullptr || (id.card == nullptr && !choose_source(id, *remote)) ||
        id.card->spec.link != remote->spec.link) {
        id.state = State::bound;
        post_event(id, RDMA_CM_EVENT_ADDR_ERROR, id.card == nullptr ? -ENODEV : -EHOSTUNREACH);
        return;
    }
    id.remote_card = remote;
    id.route.addr.addr.ibaddr.dgid = path_to(*id.card, *remote).grh.dgid;
    id.state = State::address_resolved;
    post_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
}

void time_out_resolving(Id& id) {
    id.state = State::bound;
    post_event(id, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
}

void finish_routing(Id& id) {
    set_path(id);
    id.state = State::route_resolved;
    post_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

int give_path(const Call& call, Id& id, const void* value, std::size_t length) {
    if (!call.require(id.state == State::address_resolved, "a path needs a resolved address") ||
        !id.card->is(Link::infiniband)) {
        return fail(EINVAL);
    }
    for (std::size_t at = 0; at + sizeof(ibv_path_data) <= length; at += sizeof(ibv_path_data)) {
        ibv_path_data record{};
        std::memcpy(&record, static_cast<const std::byte*>(value) + at, sizeof record);
        if (record.flags != usable_path) continue;
        ++world().counts.paths_given;
        finish_routing(id);
        id.path.dlid = record.path.dlid;  // a wrong one leads nowhere
        return 0;
    }
    return fail(EINVAL);
}

}  // namespace

std::uint16_t port_of(const sockaddr_storage& address) {
    if (address.ss_family != AF_IB) return as_ip(address).port();
    const sockaddr_ib ib = as_ib(address);
    return static_cast<std::uint16_t>(be64toh(ib.sib_sid & ib.sib_sid_mask));
}

void attach(Id& id, Card& card) {
    id.card = &card;
    id.port_num = 1;
    id.route.addr.addr.ibaddr.sgid = card.default_gid();
    id.route.addr.addr.ibaddr.pkey = 0xffff;
}

void set_path(Id& id) {
    if (id.card->is(Link::iwarp)) return;
    const ibv_ah_attr path = path_to(*id.card, *id.remote_card);
    id.path.sgid = id.card->default_gid();
    id.path.dgid = path.grh.dgid;
    id.path.slid = id.card->is(Link::infiniband) ? htons(id.card->lid) : 0;
    id.path.dlid = htons(path.dlid);
    id.path.hop_limit = path.grh.hop_limit;
    id.path.reversible = 1;
    id.path.pkey = 0xffff;
    // On RoCE the kernel knows only the local MTU.
    id.path.mtu = static_cast<std::uint8_t>(
        id.card->is(Link::roce) ? id.card->spec.mtu
                                : std::min(id.card->spec.mtu, id.remote_card->spec.mtu));
    id.route.path_rec = &id.path;
    id.route.num_paths = 1;
}

Id* find_listener(const Id& client) {
    const sockaddr_storage& wanted = client.route.addr.dst_storage;
    return world().ids.find_if([&](const Id& id) {
        return id.state == State::listening && !id.stale && id.ps == client.ps &&
               id.port == port_of(wanted) && covers(id, wanted) &&
               (id.card == nullptr || id.card == client.remote_card);
    });
}

namespace rdma {

int set_option(rdma_cm_id* id, int level, int name, void* value, std::size_t length) {
    const Call call("rdma_set_option");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    if (level == RDMA_OPTION_IB && name == RDMA_OPTION_IB_PATH) {
        return give_path(call, *found, value, length);
    }
    if (level != RDMA_OPTION_ID || name > RDMA_OPTION_ID_ACK_TIMEOUT) return fail(ENOSYS);
    const bool is_byte = name == RDMA_OPTION_ID_TOS || name == RDMA_OPTION_ID_ACK_TIMEOUT;
    if (!call.require(length == (is_byte ? 1 : sizeof(int)), "the wrong size of value") ||
        !call.require(is_byte || found->state <= State::bound, "too late for this option")) {
        return fail(EINVAL);
    }
    if (name == RDMA_OPTION_ID_REUSEADDR) found->reuse_address = *static_cast<int*>(value) != 0;
    if (name == RDMA_OPTION_ID_TOS && found->state < State::route_resolved)
        found->traffic_class = *static_cast<std::uint8_t*>(value);
    if (name == RDMA_OPTION_ID_AFONLY) found->one_family = *static_cast<int*>(value) != 0;
    return 0;
}

int bind_addr(rdma_cm_id* id, sockaddr* address) {
    const Call call("rdma_bind_addr");
    Id* found = call.live(world().ids, id);
    return found != nullptr && call.may_allocate() ? bind(call, *found, stored(address)) : -1;
}

int listen(rdma_cm_id* id, int /*backlog*/) {
    const Call call("rdma_listen");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    if (!call.require(found->state == State::bound, "the id is not just bound"))
        return fail(EINVAL);
    if (port_taken(*found, found->port, false)) return fail(EADDRINUSE);
    if (!call.may_allocate(found->card)) return -1;
    found->state = State::listening;
    return 0;
}

int resolve_addr(rdma_cm_id* id, sockaddr* source, sockaddr* destination, int timeout_ms) {
    const Call call("rdma_resolve_addr");
    Id* found = call.live(world().ids, id);
    if (found == nullptr || !call.may_allocate(found->card)) return -1;
    if (found->state == State::idle) {
        sockaddr_storage any{};
        any.ss_family = destination->sa_family;
        const bool given = source != nullptr && source->sa_family != AF_UNSPEC;
        if (bind(call, *found, given ? stored(source) : any) != 0) return -1;
    }
    if (!call.require(found->state == State::bound, "the id is in use") ||
        id->route.addr.src_addr.sa_family != destination->sa_family) {
        return fail(EINVAL);
    }
    id->route.addr.dst_storage = stored(destination);
    found->state = State::resolving;
    const bool missed = std::exchange(world().misses_neighbour, false);
    if (missed) world().counts.address_wait_ms += timeout_ms;
    send_to(found->serial, missed ? time_out_resolving : finish_resolving);
    return 0;
}

int resolve_route(rdma_cm_id* id, int /*timeout_ms*/) {
    const Call call("rdma_resolve_route");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    if (!call.require(found->state == State::address_resolved, "it needs a resolved address")) {
        return fail(EINVAL);
    }
    if (!call.may_allocate(found->card)) return -1;
    ++world().counts.route_queries;
    found->state = State::resolving;
    send_to(found->serial, finish_routing);
    return 0;
}

}  // namespace rdma
}  // namespace rs::test_double
