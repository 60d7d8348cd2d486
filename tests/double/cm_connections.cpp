// Connecting, accepting and disconnecting, and the datagram service's look-ups.
#include <cstring>

#include "tests/double/calls.hpp"
#include "tests/double/world.hpp"

namespace rs::test_double {
namespace {

using State = Id::State;

// InfiniBand's reject reasons, and its statuses for a look-up.
constexpr int no_such_service = 8;
constexpr int consumer_reject = 28;
constexpr int lookup_unsupported = 1;
constexpr int lookup_rejected = 2;

constexpr std::size_t ip_header_size = 36;

enum class Message : std::uint8_t { request, reply, reject };

std::size_t capacity(const Id& id, Message message) {
    const bool lookup = id.ps == RDMA_PS_UDP;
    if (id.card->is(Link::iwarp)) return 255;
    if (message == Message::reply) return lookup ? 136 : 196;
    if (message == Message::reject) return lookup ? 136 : 148;
    const bool raw = id.route.addr.src_addr.sa_family == AF_IB;
    return (lookup ? 216 : 92) - (raw ? 0 : ip_header_size);
}

// Private data as it arrives: padded with zeros, except on iWARP.
std::optional<Data> carry(const Call& call, const Id& id, Message message, const void* data,
                          std::size_t length) {
    if (!call.require(length <= capacity(id, message), "too much private data")) {
        return std::nullopt;
    }
    Data copy(id.card->is(Link::iwarp) ? length : capacity(id, message));
    if (length != 0) std::memcpy(copy.data(), data, length);
    return copy;
}

bool valid(const Call& call, const rdma_conn_param& parameters) {
    return call.require(parameters.retry_count <= 7 && parameters.rnr_retry_count <= 7 &&
                            parameters.responder_resources <= 1 && parameters.initiator_depth <= 1,
                        "a retry count or read depth is out of range");
}

Qp* qp_of(const Id& id) {
    return find_qp(id.offered.qp_num);
}

// The CM would repeat it only after seconds, which the double leaves out.
bool is_lost() {
    std::uint64_t& left = world().messages_until_loss;
    return left != 0 && --left == 0;
}

// Sends a CM message, which is lost unless both cards are up.
void tell_peer(const Id& id, std::function<void(Id&)> action) {
    if (id.card->up() && id.remote_card->up() && !is_lost()) send_to(id.peer, std::move(action));
}

void refuse(Id& client, bool by_program, const Data& data) {
    if (client.state != State::connecting && client.state != State::accepted) return;
    client.state = State::finished;
    if (client.ps == RDMA_PS_UDP) {
        post_event(client, RDMA_CM_EVENT_UNREACHABLE,
                   by_program ? lookup_rejected : lookup_unsupported)
            .private_data = data;
        return;
    }
    int reason = by_program ? consumer_reject : no_such_service;
    if (client.card->is(Link::iwarp)) {
        // A TCP connection that has been made takes its queue pair with it.
        reason = by_program ? -ECONNRESET : -ECONNREFUSED;
        if (Qp* qp = qp_of(client); qp != nullptr && by_program) qp->state = IBV_QPS_ERR;
    }
    post_event(client, RDMA_CM_EVENT_REJECTED, reason).private_data = data;
}

void tell_disconnected(Id& id) {
    if (id.state == State::accepted) return refuse(id, true, {});
    if (id.state < State::responded || id.state > State::disconnected) return;
    if (std::exchange(id.told_disconnected, true)) return;
    if (Qp* qp = qp_of(id)) complete_arrivals(*qp);
    post_event(id, RDMA_CM_EVENT_DISCONNECTED);
    // On InfiniBand and RoCE the queue pair lives on until its owner stops it.
    if (id.card->is(Link::iwarp) && qp_of(id) != nullptr) break_qp(*qp_of(id));
}

void deliver_request(Id& client, const Data& data) {
    Card& card = *client.remote_card;
    const bool misrouted = card.is(Link::infiniband) && client.path.dlid != htons(card.lid);
    if (card.spec.silent || !card.up() || !client.card->up() || is_lost()) return;
    if (misrouted) {
        client.state = State::finished;
        post_event(client, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
        return;
    }
    Id* listener = find_listener(client);
    if (listener == nullptr) return refuse(client, false, {});

    Id& id = make_id(listener->channel, nullptr, listener->ps);
    attach(id, card);
    id.remote_card = client.card;
    set_path(id);
    id.path.mtu = client.path.mtu;
    id.traffic_class = client.traffic_class;
    id.route.addr.src_storage = client.route.addr.dst_storage;
    id.route.addr.dst_storage = client.route.addr.src_storage;
    id.state = State::requested;
    id.heard = client.offered;
    id.peer = client.serial;
    client.peer = id.serial;

    Event& event = post_event(id, RDMA_CM_EVENT_CONNECT_REQUEST);
    event.listen_id = listener;
    event.private_data = data;
    if (id.ps == RDMA_PS_UDP) return;
    event.param.conn = client.offered;
    std::swap(event.param.conn.initiator_depth, event.param.conn.responder_resources);
}

void answer_lookup(const Id& id, std::uint32_t queue_pair, const Data& data) {
    tell_peer(id, [queue_pair, data](Id& client) {
        client.state = State::finished;
        Event& event = post_event(client, RDMA_CM_EVENT_ESTABLISHED);
        event.private_data = data;
        event.param.ud.ah_attr = path_to(*client.card, *client.remote_card);
        event.param.ud.qp_num = queue_pair;
        event.param.ud.qkey = RDMA_UDP_QKEY;
    });
}

void establish_accepted(Id& server) {
    if (server.state != State::accepted) return;
    server.state = State::connected;
    post_event(server, RDMA_CM_EVENT_ESTABLISHED);
}

// On iWARP the kernel readies the queue pair. Elsewhere that is the program's job.
void ready_iwarp(const Id& id) {
    if (Qp* qp = qp_of(id); qp != nullptr && qp->state != IBV_QPS_ERR) {
        qp->state = IBV_QPS_RTS;
        qp->peer = id.heard.qp_num;
        qp->must_hear_first = id.state == State::accepted;
    }
}

void answer_connection(Id& id, const Data& data) {
    const bool iwarp = id.card->is(Link::iwarp);
    id.state = State::accepted;
    if (find_id(id.peer) == nullptr) {
        send_to(id.serial, [](Id& self) { refuse(self, true, {}); });
        return;
    }
    tell_peer(id, [data, iwarp, offered = id.offered](Id& client) {
        if (client.state != State::connecting) return;
        client.state = iwarp ? State::connected : State::responded;
        client.heard = offered;
        if (iwarp) ready_iwarp(client);
        Event& event =
            post_event(client, iwarp ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE);
        event.private_data = data;
        event.param.conn = offered;
    });
    if (!iwarp) return;
    ready_iwarp(id);
    send_to(id.serial, establish_accepted);
}

}  // namespace

ibv_ah_attr path_to(const Card& from, const Card& to) {
    ibv_ah_attr path{};
    path.port_num = 1;
    path.grh.dgid = to.default_gid();
    path.grh.sgid_index = from.default_gid_index();
    if (from.is(Link::infiniband)) {
        path.dlid = to.lid;
    } else {
        path.is_global = 1;
        path.grh.hop_limit = 64;
    }
    return path;
}

void on_id_destroyed(Id& id) {
    if (id.peer == 0) return;
    if (id.state == State::requested) {
        tell_peer(id, [](Id& client) { refuse(client, true, {}); });
    } else if (id.ps != RDMA_PS_UDP) {
        tell_peer(id, tell_disconnected);
    }
}

// An iWARP connection is a TCP connection, which ends with its queue pair.
void on_connection_broken(const Qp& qp) {
    if (!card_of(qp.context).is(Link::iwarp)) return;
    const Id* id = world().ids.find_if([&qp](const Id& entry) { return qp_of(entry) == &qp; });
    if (id == nullptr || id->peer == 0) return;
    send_to(id->serial, tell_disconnected);
    tell_peer(*id, tell_disconnected);
}

namespace rdma {

int init_qp_attr(rdma_cm_id* id, ibv_qp_attr* attributes, int* mask) {
    const Call call("rdma_init_qp_attr");
    const Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    if (!call.require(found->card != nullptr, "the id has no device")) return fail(EINVAL);
    if (!call.may_allocate(found->card)) return -1;
    const bool iwarp = found->card->is(Link::iwarp);
    // For a datagram id the kernel gives the attributes of INIT, whatever is asked.
    const bool initial = iwarp || id->qp_type == IBV_QPT_UD;
    *mask = required_attributes(id->qp_type, initial ? IBV_QPS_INIT : attributes->qp_state);
    if (iwarp && attributes->qp_state == IBV_QPS_RTS) *mask = 0;
    attributes->port_num = 1;
    attributes->qkey = RDMA_UDP_QKEY;
    // Until a connection is under way, the CM grants no remote access.
    const bool under_way = found->state >= State::connecting;
    attributes->qp_access_flags = under_way || iwarp ? IBV_ACCESS_REMOTE_WRITE : 0;
    if (initial || attributes->qp_state == IBV_QPS_INIT) return 0;
    if (found->heard.qp_num == 0 || found->state > State::connected) return fail(EINVAL);
    attributes->dest_qp_num = found->heard.qp_num;
    attributes->rnr_retry = found->heard.rnr_retry_count;
    attributes->ah_attr = path_to(*found->card, *found->remote_card);
    attributes->ah_attr.grh.traffic_class = found->traffic_class;
    attributes->path_mtu = static_cast<ibv_mtu>(found->path.mtu);
    return 0;
}

int establish(rdma_cm_id* id) {
    const Call call("rdma_establish");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    const Qp* qp = qp_of(*found);
    if (!call.require(found->state == State::responded, "there is no response") ||
        !call.require(qp != nullptr && qp->state >= IBV_QPS_RTS, "the queue pair is not ready")) {
        return fail(EINVAL);
    }
    if (!call.may_allocate(found->card)) return -1;
    found->state = State::connected;
    tell_peer(*found, establish_accepted);  // the first data may overtake this
    return 0;
}

int notify(rdma_cm_id* id, ibv_event_type event) {
    const Call call("rdma_notify");
    Id* found = call.live(world().ids, id);
    if (found == nullptr || !call.require(event == IBV_EVENT_COMM_EST, "an unknown event"))
        return -1;
    call.require(
        std::chrono::steady_clock::now() - found->accepted_at > std::chrono::milliseconds(10),
        "the last message may only be slow");
    if (found->state != State::accepted) return fail(EISCONN);
    establish_accepted(*found);
    return 0;
}

int connect(rdma_cm_id* id, rdma_conn_param* parameters) {
    const Call call("rdma_connect");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    const auto data = carry(call, *found, Message::request, parameters->private_data,
                            parameters->private_data_len);
    if (!call.require(found->state == State::route_resolved, "it needs a resolved route") ||
        !data || !valid(call, *parameters)) {
        return fail(EINVAL);
    }
    if (!call.may_allocate(found->card)) return -1;
    found->offered = *parameters;
    if (!call.require(!found->card->is(Link::iwarp) || qp_of(*found) != nullptr,
                      "it names no queue pair, on iWARP")) {
        return fail(EINVAL);
    }
    ++world().counts.requests;
    found->state = State::connecting;
    send_to(found->serial, [data](Id& client) { deliver_request(client, *data); });
    return 0;
}

int accept(rdma_cm_id* id, rdma_conn_param* parameters) {
    const Call call("rdma_accept");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    if (!call.require(found->state == State::requested, "there is no request")) return fail(EINVAL);
    const auto data =
        carry(call, *found, Message::reply, parameters->private_data, parameters->private_data_len);
    if (!data || !valid(call, *parameters)) return fail(EINVAL);
    if (!call.may_allocate(found->card)) return -1;
    found->offered = *parameters;
    found->accepted_at = std::chrono::steady_clock::now();
    Qp* qp = qp_of(*found);
    if (!call.require(qp != nullptr && (found->card->is(Link::iwarp) || qp->state >= IBV_QPS_RTR),
                      "it names no queue pair that is ready to receive")) {
        return fail(EINVAL);
    }
    if (id->ps == RDMA_PS_UDP) {
        found->state = State::finished;
        answer_lookup(*found, qp->qp_num, *data);
    } else {
        answer_connection(*found, *data);
    }
    return 0;
}

int reject(rdma_cm_id* id, const void* data, std::uint8_t length) {
    const Call call("rdma_reject");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    if (!call.require(found->state == State::requested, "there is no request")) return fail(EINVAL);
    const auto carried = carry(call, *found, Message::reject, data, length);
    if (!carried) return fail(EINVAL);
    found->state = State::finished;
    tell_peer(*found, [carried](Id& client) { refuse(client, true, *carried); });
    return 0;
}

int disconnect(rdma_cm_id* id) {
    const Call call("rdma_disconnect");
    Id* found = call.live(world().ids, id);
    if (found == nullptr) return -1;
    if (found->card == nullptr || found->card->removed) return fail(EINVAL);
    if (found->state < State::accepted || found->state > State::connected) return fail(EINVAL);
    found->state = State::disconnected;
    // librdmacm stops only a queue pair that it has made itself.
    if (found->card->is(Link::iwarp) && qp_of(*found) != nullptr) break_qp(*qp_of(*found));
    // Our own event comes only with the peer's answer.
    tell_peer(*found, tell_disconnected);
    return 0;
}

}  // namespace rdma
}  // namespace rs::test_double
