// Asking for leases and granting them. docs/developer/protocol-rdma.md has the exchange.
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
// The largest RDMA MTU that fits in an Ethernet frame of the usual size.
constexpr std::size_t safe_message = 1024;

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
                                   .queue_pair = port != nullptr ? port->number() : 0,
                                   .target_port = peer.address.port()};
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
    if (reason == Reason::none && reply &&
        !activity_->retained.reserve(reply->buffers, route.max_message()))
        reason = Reason::no_memory;
    if (reason != Reason::none || !reply) {
        peer->lease.end();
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
    take_lease(*peer, *reply, result.queue_pair, std::move(route));
}

// The CM's packets are small, and UD reports no loss. So each answer is followed by trials, and
// only a size that has just passed is used.
void AutoSocket::take_lease(Peer& peer, const ud::LeaseReply& reply, std::uint32_t queue_pair,
                            ud::Route route) {
    Lease& lease = peer.lease;
    if (lease.ticket != reply.ticket) lease = {};
    if (lease.passed == 0) activity_->reason = lease.held ? Reason::lane_failed : Reason::searching;
    lease.ticket = reply.ticket;
    lease.queue_pair = queue_pair;
    lease.route = std::move(route);
    lease.held = true;
    lease.expires_at = peer.asked_at + lease_life;
    lease.tried = std::min<std::size_t>(lease.route.max_message(), reply.max_message);
    lease.max_message = std::min(std::exchange(lease.passed, 0), lease.tried);
    send_trials(lease);
}

void AutoSocket::send_trials(const Lease& lease) {
    static constinit std::array<std::byte, 4096> padding{};
    const ud::Encoded header = ud::LeaseHeader{Kind::trial, 0, lease.ticket}.encode();
    const iovec piece{padding.data(), padding.size()};
    const auto try_size = [&](std::size_t size) {
        lease.route.send(lease.queue_pair, header.bytes(), {&piece, size - header.size}, true);
    };
    if (lease.tried > safe_message) try_size(safe_message);
    try_size(lease.tried);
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
    if (const Verdict verdict = consider(source, request->target_port); verdict != Verdict::granted)
        return refuse(verdict);

    base::Ref<ud::QueuePair> port;
    const Reason reason = prepare_port(local, port);
    const guest::Lock lock(mutex());
    Peer* peer = phase() == Phase::active ? activity_->peers.find(source) : nullptr;
    if (peer == nullptr || reason != Reason::none) return refuse(Verdict::unavailable);
    activity_->reason = Reason::searching;
    if (!grant(*peer, *port, request->queue_pair)) return refuse(Verdict::not_yet);
    const ud::LeaseReply reply{Verdict::granted, static_cast<std::uint16_t>(port->max_message()),
                               peer->grant.ticket,
                               static_cast<std::uint16_t>(port->receive_buffers())};
    return {reply.encode(), port->number()};
}

// A firewall stands between a source and the kernel socket, so only what has passed it gets by.
Verdict AutoSocket::consider(const base::Address& source, std::uint16_t target_port) {
    const guest::Lock lock(mutex());
    if (phase() != Phase::active || target_port != bound().port()) return Verdict::unavailable;
    if (refusal_of(source, target_port, false) != Reason::none) return Verdict::unavailable;
    const Peer* peer = activity_->peers.find(source);
    if (peer != nullptr && base::now() - peer->heard_at < just_heard) return Verdict::granted;
    if (activity_->anonymous) manage();
    return Verdict::not_yet;
}

bool AutoSocket::grant(Peer& peer, const ud::QueuePair& port, std::uint32_t queue_pair) {
    Grant& grant = peer.grant;
    if (grant.recalled_at) return false;
    // It is another socket now, perhaps on another port.
    if (grant.ticket != 0 && !grant.lookup && (grant.left || grant.queue_pair != queue_pair))
        grant = {};
    grant.expires_at = base::now() + grant_life;
    if (!grant.route.usable() && !grant.lookup) {
        grant.lookup = ud::Lookup::start(
            *this, port.local(), peer.address, std::nullopt,
            [this](auto& lookup, const auto& result) { on_way_back(lookup, result); });
    }
    // A thread that still waits in the kernel would sleep through UD's datagrams.
    if (!grant.route.usable() || queue_pair == 0 || kernel_in_use(Direction::receive)) return false;
    if (must_catch_up(peer)) {
        activity_->reason = Reason::paused;
        return false;
    }
    peer.stalled_at.reset();
    grant.granted_at = base::now();
    grant.revoked = false;
    if (grant.ticket == 0) {
        // A ticket is random, but for its low bits, which name the peer's entry.
        constexpr std::uint64_t entries = PeerTable<Peer>::capacity;
        grant.ticket =
            (base::random_number() | entries) / entries * entries + activity_->peers.index_of(peer);
        grant.queue_pair = queue_pair;
        schedule();
    }
    return true;
}

// A reader that is still behind after a recall would only need another.
bool AutoSocket::must_catch_up(const Peer& peer) {
    return peer.stalled_at &&
           (peer.heard_at <= *peer.stalled_at || has_unread() || kernel_queued() != 0);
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

}  // namespace rs::datagram
