#include "tests/double/fabric.hpp"

#include <arpa/inet.h>

#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "tests/double/calls.hpp"
#include "tests/double/world.hpp"

namespace rs::test_double {
namespace {

base::Address parse_address(const std::string& text) {
    sockaddr_in6 address{};
    address.sin6_family = AF_INET6;
    const std::string v6 = text.find(':') == std::string::npos ? "::ffff:" + text : text;
    if (inet_pton(AF_INET6, v6.c_str(), &address.sin6_addr) != 1) {
        throw std::invalid_argument("not an IP address: " + text);
    }
    return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

void give_gids(Card& card) {
    ibv_gid gid{};
    const auto add = [&](ibv_gid_type type) {
        card.gids.push_back({gid, static_cast<std::uint32_t>(card.gids.size()), 1, type, 0});
    };
    if (!card.is(Link::roce)) {
        gid.global.subnet_prefix = htobe64(0xfe80ULL << 48);
        gid.global.interface_id = htobe64(0x0002c90300000000ULL + card.lid);
        return add(IBV_GID_TYPE_IB);
    }
    card.gids.emplace_back();
    for (const base::Address& address : card.addresses) {
        const in6_addr bytes = address.as_v6();
        std::memcpy(gid.raw, &bytes, sizeof gid.raw);
        add(IBV_GID_TYPE_ROCE_V1);
        add(IBV_GID_TYPE_ROCE_V2);
    }
}

void remove(Card& card) {
    World& w = world();
    if (std::exchange(card.removed, true)) return;
    for (const auto& qp : w.qps) {
        if (&card_of(qp->context) == &card) break_qp(*qp);
    }
    for (const auto& context : w.contexts) {
        if (context->device != &card) continue;
        context->events.push_back({{}, IBV_EVENT_DEVICE_FATAL});
        ring(context->async_fd);
    }
    for (const auto& id : w.ids) {
        if (id->card == &card) post_event(*id, RDMA_CM_EVENT_DEVICE_REMOVAL);
    }
}

}  // namespace

Fabric::Fabric(std::uint64_t seed) {
    install(false);
    const Call call("Fabric");
    World& w = world();
    w.random.seed(seed);
    w.failed_call.clear();
    w.violations.clear();
    w.counts = {};
    w.needs_fork_init = false;
    w.largest_packet = SIZE_MAX;
    w.messages_until_loss = 0;
}

Fabric::~Fabric() {
    const Call call("~Fabric");
    World& w = world();
    for (Card* card : w.cards) remove(*card);
    w.cards.clear();
    w.paused = false;
    w.pinned_limit = std::numeric_limits<std::size_t>::max();
    w.page_size = 4096;
    w.calls_until_failure = 0;
}

// These are members so that none can be called while no Fabric exists.
// NOLINTBEGIN(readability-convert-member-functions-to-static)

std::size_t Fabric::add_card(const CardSpec& spec) {
    const Call call("add_card");
    World& w = world();
    // Contexts outlive their Fabric, as they outlive an unplugged card.
    static auto* const all = new std::deque<Card>;
    Card& card = all->emplace_back();
    card.spec = spec;
    card.lid = static_cast<std::uint16_t>(w.cards.size() + 1);
    card.node_type = card.is(Link::iwarp) ? IBV_NODE_RNIC : IBV_NODE_CA;
    card.transport_type = card.is(Link::iwarp) ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
    std::snprintf(card.name, sizeof card.name, "double%zu", all->size());
    for (const std::string& text : spec.addresses) card.addresses.push_back(parse_address(text));
    give_gids(card);
    card.cm_context.device = &card;
    card.cm_context.cmd_fd = card.cm_context.async_fd = -1;
    w.cards.push_back(&card);
    return w.cards.size() - 1;
}

void Fabric::remove_card(std::size_t card) {
    const Call call("remove_card");
    remove(*world().cards.at(card));
}

void Fabric::fail_over(std::size_t card) {
    const Call call("fail_over");
    for (const auto& id : world().ids) {
        if (id->card != world().cards.at(card)) continue;
        id->stale = true;
        post_event(*id, RDMA_CM_EVENT_ADDR_CHANGE);
    }
}

void Fabric::change_partition(std::size_t card) {
    const Call call("change_partition");
    const World& w = world();
    for (const auto& qp : w.qps) {
        if (&card_of(qp->context) == w.cards.at(card)) qp->qkey = 0;
    }
    for (const auto& context : w.contexts) {
        if (context->device != w.cards.at(card)) continue;
        context->events.push_back({{.port_num = 1}, IBV_EVENT_PKEY_CHANGE});
        ring(context->async_fd);
    }
}

void Fabric::move_gids(std::size_t card) {
    const Call call("move_gids");
    std::vector<ibv_gid_entry>& gids = world().cards.at(card)->gids;
    gids.emplace(gids.begin());
}

void Fabric::set_cable(std::size_t card, bool plugged) {
    const Call call("set_cable");
    world().cards.at(card)->plugged = plugged;
    wake_cards();
}

void Fabric::deafen(Side side) {
    const Call call("deafen");
    for (const auto& qp : world().qps) {
        // The dialler's is made first.
        if ((qp->qp_num < qp->peer) == (side == Side::dialler)) qp->deaf = true;
    }
}

void Fabric::limit_packets(std::size_t bytes, bool route_knows) {
    const Call call("limit_packets");
    world().largest_packet = bytes;
    world().route_knows = route_knows;
}

void Fabric::lose_cm_message(std::uint64_t nth) {
    const Call call("lose_cm_message");
    world().messages_until_loss = nth;
}

void Fabric::miss_neighbour() {
    const Call call("miss_neighbour");
    world().misses_neighbour = true;
}

ibv_gid Fabric::gid(std::size_t card) const {
    const Call call("gid");
    return world().cards.at(card)->default_gid();
}

void Fabric::pause(bool paused) {
    const Call call("pause");
    world().paused = paused;
    wake_cards();
}

void Fabric::catch_up() {
    const Call call("catch_up");
    while (run_batch(world())) continue;
}

void Fabric::use_old_system() {
    install(true);
    const Call call("use_old_system");
    world().needs_fork_init = true;
}

void Fabric::limit_pinned_memory(std::size_t bytes, std::size_t page_size) {
    const Call call("limit_pinned_memory");
    world().pinned_limit = bytes;
    world().page_size = page_size;
}

void Fabric::fail_call(std::uint64_t nth) {
    const Call call("fail_call");
    world().calls_until_failure = nth;
    if (nth != 0) world().failed_call.clear();
}

std::string Fabric::failed_call() const {
    const Call call("failed_call");
    return world().failed_call;
}

Counts Fabric::counts() const {
    const Call call("counts");
    return world().counts;
}

std::size_t Fabric::pinned_bytes() const {
    const Call call("pinned_bytes");
    return world().pinned;
}

std::string Fabric::violations() const {
    const Call call("violations");
    return world().violations;
}

std::string Fabric::live_objects() const {
    const Call call("live_objects");
    const World& w = world();
    std::string text;
    const auto add = [&text](const char* name, std::size_t count) {
        if (count != 0) text += (text.empty() ? "" : " ") + (name + ('=' + std::to_string(count)));
    };
    add("event_channel", w.event_channels.size());
    add("event", w.events.size());
    add("id", w.ids.size());
    add("context", w.contexts.size());
    add("pd", w.pds.size());
    add("comp_channel", w.comp_channels.size());
    add("cq", w.cqs.size());
    add("qp", w.qps.size());
    add("mr", w.mrs.size());
    add("ah", w.ahs.size());
    return text;
}

// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace rs::test_double
