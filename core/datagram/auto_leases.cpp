// Asking for leases and granting them. docs/datagrams.md has the exchange.
#include <algorithm>

#include "core/base/random.hpp"
#include "core/datagram/auto_socket.hpp"

namespace rs::datagram {
namespace {

using namespace std::chrono_literals;
using status::Reason;
using Verdict = ud::LeaseReply::Verdict;

// From the question. No datagram is sent to a dead queue pair for longer than this.
constexpr auto lease_life = 1500ms;
// From the answer. It only has to outlast the lease.
constexpr auto grant_life = 3s;
// A probe comes at least once a second, and the program may be slow to read it.
constexpr auto just_heard = 2500ms;
// A peer that says "not yet" is getting ready, and stays so for only a few seconds.
constexpr int not_yet_pause_ms = 250;

Reason reason_of(const ud::Lookup::Result& result, const std::optional<ud::LeaseReply>& reply) {
    if (result.error != 0 && result.error != -ECONNREFUSED) return ud::reason_for(result.error);
    if (!reply) return Reason::peer_silent;
    switch (reply->verdict) {
        case Verdict::granted:
            return result.error == 0 ? Reason::none : Reason::peer_misbehaved;
        case Verdict::not_yet:
            return Reason::searching;
        case Verdict::wrong_version:
            return Reason::peer_version;
        default:
            return Reason::rdma_refused;
    }
}

}  // namespace

void AutoSocket::ask(Peer& peer) {
    const ud::QueuePair* port = ports().find(peer.local);
    const ud::LeaseRequest request{.source_port = bound().port(),
                                   .queue_pair = port != nullptr ? port->number() : 0};
    peer.sent_since_asking = false;
    peer.asked_at = base::now();
    peer.lookup =
        ud::Lookup::start(*this, peer.local, peer.address, request.encode(),
                          [this](auto& lookup, const auto& result) { on_answer(lookup, result); });
}

void AutoSocket::on_answer(ud::Lookup& lookup, const ud::Lookup::Result& result) {
    const std::optional<ud::LeaseReply> reply = ud::LeaseReply::parse(result.answer);
    Reason reason = reason_of(result, reply);
    ud::Route route;
    if (reason == Reason::none || reason == Reason::searching) {
        base::Ref<ud::QueuePair> port;
        if (const Reason refusal = prepare_port(lookup.local(), port); refusal != Reason::none) {
            reason = refusal;
        } else if (const int error =
                       reason == Reason::none ? port->make_route(result.path, route) : 0) {
            reason = ud::reason_for(error);
        }
    }

    const guest::Lock lock(mutex());
    Peer* peer = phase() == Phase::active ? activity_->peers.find(lookup.peer()) : nullptr;
    if (peer == nullptr || peer->lookup.get() != &lookup) return;
    peer->lookup = {};
    schedule();
    Lease& lease = peer->lease;
    if (reason != Reason::none || !reply) {
        lease = {};
        if (reason == Reason::searching) {
            peer->asking.failed(base::now(), not_yet_pause_ms);
        } else {
            peer->asking.failed(base::now());
        }
        // The route may have changed.
        if (result.error != 0 && result.error != -ECONNREFUSED) peer->local = {};
        activity_->reason = reason;
        return;
    }
    peer->asking.succeeded();
    if (lease.ticket != reply->ticket) lease = {};
    lease.ticket = reply->ticket;
    lease.queue_pair = result.queue_pair;
    lease.max_payload =
        std::min<std::size_t>(route.max_message(), reply->max_message) - ud::LeaseHeader::size;
    lease.route = std::move(route);
    lease.expires_at = peer->asked_at + lease_life;
}

void AutoSocket::on_revoked(std::uint64_t ticket) {
    activity_->peers.for_each([&](Peer& peer) {
        if (ticket == 0 || peer.lease.ticket != ticket) return;
        // The answer to a renewal may have crossed it.
        if (peer.lookup) std::exchange(peer.lookup, {})->cancel();
        peer.lease = {};
        activity_->reason = Reason::peer_returned;
        schedule();
    });
}

ud::Responder::Answer AutoSocket::on_question(const base::Address& local, const base::Address& host,
                                              ud::Bytes question) {
    const auto refuse = [](Verdict verdict) {
        return ud::Responder::Answer{ud::LeaseReply{verdict}.encode()};
    };
    const std::optional<ud::LeaseRequest> request = ud::LeaseRequest::parse(question);
    if (!request) return {};
    if (request->version != ud::lease_version) return refuse(Verdict::wrong_version);
    const base::Address source = host.with_port(request->source_port);
    if (const Verdict verdict = consider(source); verdict != Verdict::granted)
        return refuse(verdict);

    base::Ref<ud::QueuePair> port;
    const Reason reason = prepare_port(local, port);
    const guest::Lock lock(mutex());
    Peer* peer = phase() == Phase::active ? activity_->peers.find(source) : nullptr;
    if (peer == nullptr || reason != Reason::none) return refuse(Verdict::unavailable);
    activity_->reason = Reason::searching;
    if (!grant(*peer, *port, request->queue_pair)) return refuse(Verdict::not_yet);
    const ud::LeaseReply reply{Verdict::granted, static_cast<std::uint16_t>(port->max_message()),
                               peer->grant.ticket};
    return {reply.encode(), port->number()};
}

// A firewall stands between a source and the kernel socket, so only what has passed it gets by.
Verdict AutoSocket::consider(const base::Address& source) {
    const guest::Lock lock(mutex());
    if (phase() != Phase::active) return Verdict::unavailable;
    const Peer* peer = activity_->peers.find(source);
    if (peer != nullptr && base::now() - peer->heard_at < just_heard) return Verdict::granted;
    if (activity_->anonymous) manage();
    return Verdict::not_yet;
}

bool AutoSocket::grant(Peer& peer, const ud::QueuePair& port, std::uint32_t queue_pair) {
    Grant& grant = peer.grant;
    grant.expires_at = base::now() + grant_life;
    if (!grant.route.usable() && !grant.lookup) {
        grant.lookup = ud::Lookup::start(
            *this, port.local(), peer.address, std::nullopt,
            [this](auto& lookup, const auto& result) { on_way_back(lookup, result); });
    }
    // A thread that still waits in the kernel would sleep through UD's datagrams.
    if (!grant.route.usable() || queue_pair == 0 || kernel_in_use(Direction::receive)) return false;
    if (grant.ticket == 0 || grant.queue_pair != queue_pair) {
        // A ticket is random, but for its low bits, which name the peer's entry.
        constexpr std::uint64_t entries = PeerTable<Peer>::capacity;
        grant.ticket =
            (base::random_number() | entries) / entries * entries + activity_->peers.index_of(peer);
        grant.queue_pair = queue_pair;
        schedule();
    }
    return true;
}

void AutoSocket::on_way_back(ud::Lookup& lookup, const ud::Lookup::Result& result) {
    base::Ref<ud::QueuePair> port;
    ud::Route route;
    if (result.error == 0 && prepare_port(lookup.local(), port) == Reason::none) {
        port->make_route(result.path, route);
    }
    const guest::Lock lock(mutex());
    Peer* peer = phase() == Phase::active ? activity_->peers.find(lookup.peer()) : nullptr;
    if (peer == nullptr || peer->grant.lookup.get() != &lookup) return;
    peer->grant.lookup = {};
    peer->grant.route = std::move(route);
}

// The ticket stays good for what is already on its way. If this is lost, the lease runs out.
void AutoSocket::revoke(Peer& peer) {
    Grant& grant = peer.grant;
    if (grant.lookup) std::exchange(grant.lookup, {})->cancel();
    if (grant.ticket == 0) return;
    const ud::Encoded message =
        ud::LeaseHeader{ud::LeaseHeader::Kind::revoke, 0, grant.ticket}.encode();
    if (grant.route.send(grant.queue_pair, message.bytes(), {nullptr, 0}) != -EAGAIN) return;
    grant.route.queue_pair().flush();
    grant.route.send(grant.queue_pair, message.bytes(), {nullptr, 0});
}

}  // namespace rs::datagram
