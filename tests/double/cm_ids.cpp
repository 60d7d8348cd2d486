// The CM's channels, ids and events.
#include <algorithm>

#include "tests/double/calls.hpp"
#include "tests/double/world.hpp"

namespace rs::test_double {
namespace {

// Drops the id's untaken events, and the requests that they announce.
void discard(Id& id) {
    auto& channel = *static_cast<EventChannel*>(id.channel);
    std::vector<Id*> orphans;
    const auto dropped = std::erase_if(channel.events, [&](const Event& event) {
        if (event.listen_id == &id) orphans.push_back(static_cast<Id*>(event.id));
        return event.id == &id || event.listen_id == &id;
    });
    for (auto n = dropped; n != 0; --n) silence(channel.fd);
    for (Id* orphan : orphans) discard(*orphan);
    on_id_destroyed(id);
    world().ids.destroy(&id);
}

}  // namespace

Id* find_id(std::uint64_t serial) {
    return world().ids.find_if([serial](const Id& id) { return id.serial == serial; });
}

Id& make_id(rdma_event_channel* channel, void* context, rdma_port_space space) {
    Id& id = world().ids.make();
    id.serial = world().next_number++;
    id.channel = channel;
    id.context = context;
    id.ps = space;
    id.qp_type = space == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC;
    return id;
}

Event& post_event(Id& id, rdma_cm_event_type type, int status) {
    Event& event = static_cast<EventChannel*>(id.channel)->events.emplace_back();
    event.id = &id;
    event.event = type;
    event.status = status;
    ring(id.channel->fd);
    return event;
}

void send_to(std::uint64_t serial, std::function<void(Id&)> action) {
    world().wire.emplace_back([serial, action = std::move(action)] {
        Id* id = find_id(serial);
        if (id != nullptr && (id->card == nullptr || !id->card->removed)) action(*id);
    });
    wake_cards();
}

namespace rdma {

rdma_event_channel* create_event_channel() {
    const Call call("rdma_create_event_channel");
    const std::vector<Card*>& cards = world().cards;
    if (std::all_of(cards.begin(), cards.end(), [](const Card* card) { return card->removed; })) {
        return fail_null(ENODEV);
    }
    if (!call.may_allocate()) return nullptr;
    const int fd = open_doorbell();
    if (fd < 0) return fail_null(-fd);
    EventChannel& channel = world().event_channels.make();
    channel.fd = fd;
    return &channel;
}

void destroy_event_channel(rdma_event_channel* channel) {
    const Call call("rdma_destroy_event_channel");
    World& w = world();
    const EventChannel* found = call.live(w.event_channels, channel);
    if (found == nullptr ||
        !call.require(!w.ids.find_if([channel](const Id& id) { return id.channel == channel; }),
                      "it still has ids")) {
        return;
    }
    close_doorbell(channel->fd);
    w.event_channels.destroy(found);
}

int get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
    await_doorbell(channel->fd);
    const Call call("rdma_get_cm_event");
    EventChannel* found = call.live(world().event_channels, channel);
    if (found == nullptr) return -1;
    if (found->events.empty()) return fail(EAGAIN);
    silence(channel->fd);
    Event& taken = world().events.make();
    taken = std::move(found->events.front());
    found->events.pop_front();
    // As in librdmacm, an identifier learns of its device and its listener's context only in a
    // call.
    if (taken.listen_id != nullptr) taken.id->context = taken.listen_id->context;
    const Id* concerned = static_cast<Id*>(taken.id);
    if (concerned->card != nullptr) taken.id->verbs = &concerned->card->cm_context;
    // The two members of the union begin alike.
    taken.param.conn.private_data =
        taken.private_data.empty() ? nullptr : taken.private_data.data();
    taken.param.conn.private_data_len = static_cast<std::uint8_t>(taken.private_data.size());
    *event = &taken;
    return 0;
}

int ack_cm_event(rdma_cm_event* event) {
    const Call call("rdma_ack_cm_event");
    Event* found = call.live(world().events, event);
    if (found == nullptr) return -1;
    std::fill(found->private_data.begin(), found->private_data.end(), std::byte{0xdd});
    world().events.destroy(found);
    return 0;
}

int create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context, rdma_port_space space) {
    const Call call("rdma_create_id");
    if (call.live(world().event_channels, channel) == nullptr || !call.may_allocate()) return -1;
    *id = &make_id(channel, context, space);
    return 0;
}

int destroy_id(rdma_cm_id* id) {
    const Call call("rdma_destroy_id");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    const auto concerns = [id](const Event& event) {
        return event.id == id || event.listen_id == id;
    };
    call.require(world().events.find_if(concerns) == nullptr,
                 "it would wait for an event's acknowledgement");
    discard(*found);
    return 0;
}

}  // namespace rdma
}  // namespace rs::test_double
