// How a native datagram socket learns its peers' queue pairs and tells them of its own.
#include <algorithm>

#include "core/base/random.hpp"
#include "core/base/sys.hpp"
#include "core/datagram/native_socket.hpp"
#include "core/verbs/interfaces.hpp"

namespace rs::datagram {
namespace {

using namespace std::chrono_literals;
using status::Reason;

constexpr std::uint32_t no_queue_pair = ud::UdpHeader::no_queue_pair;
// A probe goes by UDP at least once a second, and is answered. Silence means that the peer has
// gone.
constexpr auto longest_silence = 1750ms;
// Trials go with the probes, and UD outlasts the loss of one round.
constexpr auto trial_period = 400ms;
constexpr auto proof_life = 2500ms;
// What fits in an Ethernet frame of the usual size.
constexpr std::size_t small_trial = 1024;
constexpr std::array<std::byte, ud::UdpHeader::max_packet> padding{};

}  // namespace

bool NativeSocket::start() {
    activity_.reset(new (std::nothrow) Activity(base::random_number()));
    if (activity_ && activate()) return true;
    activity_.reset();
    return false;
}

NativeSocket::Peer* NativeSocket::meet(const base::Address& address) {
    if (phase() == Phase::dormant) start();
    if (phase() != Phase::active) return nullptr;
    Peer* peer = activity_->peers.find_or_add(address);
    if (peer == nullptr) return nullptr;
    peer->seen_at = activity_->clock = base::now();
    ++peer->calls;
    if (!peer->local && peer->resolving.due(activity_->clock)) {
        peer->local = verbs::source_address(bound(), address);
        if (!peer->local) peer->resolving.failed(activity_->clock);
    }
    schedule(activity_->clock + tick_period);
    return peer;
}

// The first packet must name the queue pair: rdma-core takes any number for one, and keeps it.
ud::QueuePair* NativeSocket::port_for(const Peer& peer) {
    if (!peer.local) return nullptr;
    if (ud::QueuePair* port = ports().find(peer.local)) return port;
    std::array<Refusal, 4>& refusals = activity_->refusals;
    auto* refusal = std::find_if(refusals.begin(), refusals.end(), [&peer](const Refusal& entry) {
        return entry.local == peer.local;
    });
    const bool known = refusal != refusals.end();
    if ((known && !refusal->opening.due(activity_->clock)) || guest::in_signal_handler())
        return nullptr;

    const Reason reason = add_port(peer.local);
    if (reason == Reason::none) {
        if (known) *refusal = {};
        return ports().find(peer.local);
    }
    if (!known) {
        refusal = &refusals[activity_->next_refusal++ % refusals.size()];
        *refusal = {peer.local, {}};
    }
    refusal->opening.failed(activity_->clock);
    activity_->reason = reason;
    schedule();
    return nullptr;
}

Reason NativeSocket::add_port(const base::Address& local) {
    if (ports().size() == Ports::capacity) return Reason::no_memory;
    int v6_only = 0;
    if (local.family() != domain()) sys::get_option(fd(), IPPROTO_IPV6, IPV6_V6ONLY, v6_only);
    if (v6_only != 0 || !verbs::Interface::of(fd()).has(local)) return Reason::socket_option;
    if (const Reason reason = share().claim(false); reason != Reason::none) return reason;
    base::Ref<ud::QueuePair> port;
    if (const int error = open_port(local, next_depths(), port)) return ud::reason_for(error);
    ports().add(std::move(port));
    activity_->reason = Reason::peer_silent;
    wake();  // a sleeper has not armed it
    return Reason::none;
}

std::size_t NativeSocket::proven_size(const Peer& peer, base::Time now) {
    if (!peer.route.usable() || peer.queue_pair == no_queue_pair ||
        now - peer.announced_at >= longest_silence) {
        return 0;
    }
    const std::size_t full = peer.route.max_message();
    if (!peer.answers_trials || now - peer.full_passed_at < proof_life) return full;
    return now - peer.small_passed_at < proof_life ? std::min(small_trial, full) : 0;
}

// rdma-core would take a trial for a datagram.
void NativeSocket::try_path(Peer& peer) {
    if (!peer.answers_trials || !peer.route.usable() || peer.queue_pair == no_queue_pair ||
        activity_->clock - peer.tried_at < trial_period) {
        return;
    }
    if (peer.tried_at > std::max(peer.small_passed_at, peer.full_passed_at))
        activity_->reason = Reason::lane_failed;
    peer.tried_at = activity_->clock;
    const auto send = [&](ud::Trial trial, std::size_t size) {
        const ud::Encoded header =
            ud::SourceHeader{.source = peer.local.with_port(bound().port()), .trial = trial}
                .encode();
        const iovec rest{const_cast<std::byte*>(padding.data()), size - header.size};
        peer.route.send(peer.queue_pair, header.bytes(), {&rest, rest.iov_len}, true);
    };
    const std::size_t full = std::min(peer.route.max_message(), padding.size());
    send(ud::Trial::full, full);
    if (full > small_trial) send(ud::Trial::small, small_trial);
}

void NativeSocket::on_header(const base::Address& source, const ud::UdpHeader& header) {
    Peer* peer = meet(source);
    if (peer == nullptr) return;
    if (std::exchange(peer->queue_pair, header.queue_pair) != header.queue_pair) {
        peer->route = {};  // it may be on another port now
        peer->tried_at = peer->small_passed_at = peer->full_passed_at = {};
        schedule();
    }
    peer->announced_at = activity_->clock;
    peer->answers_trials = header.trial != ud::Trial::none;
    if (header.trial == ud::Trial::small) peer->small_passed_at = activity_->clock;
    if (header.trial == ud::Trial::full) peer->full_passed_at = activity_->clock;
    if (header.trial > ud::Trial::offered) activity_->reason = Reason::peer_silent;
    const ud::QueuePair* port = port_for(*peer);
    if (port == nullptr) return;
    if (!header.control) {
        announce(*peer, port->number());
        has_sent_ = false;  // the peer may have gone since, and the refusal is then of this
    }
    resolve(*peer);
}

void NativeSocket::announce(const Peer& peer, std::uint32_t queue_pair, ud::Trial trial) {
    const ud::Encoded header = ud::UdpHeader{true, queue_pair, trial}.encode(peer.local);
    sockaddr_in6 name{};
    socklen_t length = sizeof name;
    peer.address.copy_out(domain(), reinterpret_cast<sockaddr*>(&name), &length);
    const ssize_t result = sys::call(SYS_sendto, fd(), header.data.data(), header.size,
                                     MSG_DONTWAIT | MSG_NOSIGNAL, &name, length);
    if (result == -ECONNREFUSED) keep_error(result);
}

void NativeSocket::resolve(Peer& peer) {
    if (peer.queue_pair == no_queue_pair || peer.in_use() || activity_->lookups == most_lookups ||
        !peer.resolving.due(activity_->clock)) {
        return;
    }
    peer.marking = base::Marking::of(fd(), peer.address.family());
    peer.lookup = ud::Lookup::start(
        *this, peer.local, peer.address, std::nullopt,
        [this](auto& lookup, const auto& result) { on_path(lookup, result); }, peer.marking);
    if (peer.lookup) ++activity_->lookups;
}

// A peer with no route gets UDP, and its answer has the path resolved again.
void NativeSocket::follow_marking() {
    const guest::Lock lock(mutex());
    if (phase() != Phase::active) return;
    activity_->peers.for_each([this](Peer& peer) {
        if (!peer.in_use() || peer.marking == base::Marking::of(fd(), peer.address.family()))
            return;
        peer.route = {};
        if (!peer.lookup) return;
        std::exchange(peer.lookup, {})->cancel();
        --activity_->lookups;
    });
}

void NativeSocket::on_path(ud::Lookup& lookup, const ud::Lookup::Result& result) {
    const guest::Lock lock(mutex());
    Peer* peer = phase() == Phase::active ? activity_->peers.find(lookup.peer()) : nullptr;
    if (peer == nullptr || peer->lookup.get() != &lookup) return;
    peer->lookup = {};
    --activity_->lookups;
    schedule();
    ud::QueuePair* port = ports().find(lookup.local());
    int error = port != nullptr ? result.error : -ENODEV;
    if (error == 0) error = port->make_route(result.path, peer->route);
    if (error == 0) return peer->resolving.succeeded();
    peer->resolving.failed(base::now());
    activity_->reason = ud::reason_for(error);
}

// The queue pairs stay while the socket is open, because rdma-core's peers never stop using them.
void NativeSocket::tend() {
    const guest::Lock lock(mutex());
    if (phase() != Phase::active) return;
    if (!next_size_ && (kernel_state() & POLLIN) != 0) notify(POLLIN);
    const base::Time now = activity_->clock = base::now();
    bool sends = false;
    bool any = false;
    activity_->peers.for_each([&](Peer& peer) {
        if (peer.local && ports().find(peer.local) == nullptr && peer.route.max_message() != 0) {
            peer.route = {};
            announce(peer, no_queue_pair);
            activity_->reason = Reason::lane_failed;
        }
        sends = sends || proven_size(peer, now) != 0;
        any = true;
        if (!peer.lookup && now - peer.seen_at > idle_time) activity_->peers.erase(peer);
    });
    if (ports().size() == 0 || now - activity_->received_at > idle_time)
        activity_->received_at = {};
    const bool receives = activity_->received_at != base::Time();
    report_paths(sends, receives, activity_->reason);
    if (any || receives) schedule(now + tick_period);
}

void NativeSocket::dismiss_peers(Reason /*reason*/) {
    activity_->peers.for_each([this](Peer& peer) {
        if (peer.lookup) std::exchange(peer.lookup, {})->cancel();
        peer.route = {};
        if (peer.local && ports().find(peer.local) != nullptr) announce(peer, no_queue_pair);
    });
}

void NativeSocket::on_dormant() {
    activity_.reset();
    // The next call starts it again. Until then the process may want to be without our thread.
    if (!has_waiters() && !has_registrations()) unwatch_kernel();
    wake();  // a thread in poll() does so now
}

// Connecting fixes the local address, and disconnecting may free it.
void NativeSocket::on_connected() {
    if (phase() != Phase::active) return;
    // A disconnect has given up the port that the peers know.
    if (bound().port() == 0) return withdraw(Reason::not_connected);
    activity_->peers.for_each([this](Peer& peer) {
        if (peer.local.same_host(bound())) return;
        peer.local = {};
        peer.route = {};
    });
}

}  // namespace rs::datagram
