#include "core/shm/spares.hpp"

#include <bit>

#include "core/shm/lane.hpp"
#include "core/shm/mirror.hpp"

namespace rs::shm {
namespace {

// The ports only find the request. The claims say whose it is.
std::uint64_t asking_word(const Endpoints& endpoints) {
    const std::uint64_t local = endpoints.local.port();
    const std::uint64_t peer = endpoints.peer.port();
    return (endpoints.is_client ? local << 16 | peer : peer << 16 | local) << 32 | Request::asking;
}

Request& request_in(LinkEnd& end, std::uint64_t asking) {
    // Linux gives connections even ports.
    return end.requests[((asking >> 49) + (asking >> 32)) % std::size(end.requests)];
}

// The inode of the connection's other socket if the link's peer holds it, or else 0.
std::uint64_t held_mirror(Link& link, const Endpoints& endpoints) {
    Mirror mirror;
    return find_mirror(endpoints.local, endpoints.peer, Effort::quick, mirror) == 0 &&
                   link.peer_holds(mirror)
               ? mirror.inode
               : 0;
}

std::unique_ptr<Lane> lane_on(base::Ref<Port> port, const base::Ref<Link>& link) {
    std::unique_ptr<Lane> lane(new (std::nothrow) Lane(port, link->side(), link));
    if (!lane) link->remove(*port);
    return lane;
}

}  // namespace

void SpareRequest::post(const Endpoints& endpoints) {
    asking_ = asking_word(endpoints);
    const std::uint64_t service = LinkEnd::service_bit(endpoints.peer.port());
    socket_ = endpoints.fd;
    const auto serves = [service](Link& link) { return (link.peer_end().services & service) != 0; };
    for (const base::Ref<Link>& link : Links::get().warm(serves)) {
        Request& request = request_in(link->own_end(), asking_);
        std::uint64_t free = 0;
        if (!request.word.compare_exchange_strong(free, Request::being_written)) continue;
        if (!link->show(socket_)) {
            request.word = 0;
            continue;
        }
        request.syn = std::bit_cast<std::uint64_t>(endpoints.syn);
        request.word = asking_;
        ++link->own_end().open_requests;
        links_.push_back(link);
    }
}

bool SpareRequest::is_answered() const {
    return std::ranges::any_of(links_, [this](const base::Ref<Link>& link) {
        return request_in(link->own_end(), asking_).word != asking_;
    });
}

std::unique_ptr<rs::Lane> SpareRequest::take_answer(const Endpoints& endpoints) {
    return end(&endpoints);
}

[[gnu::hot]] void SpareRequest::withdraw() {
    end(nullptr);
}

void SpareRequest::forget() {
    for (base::Ref<Link>& link : links_) link.leak();
    links_.clear();
}

[[gnu::hot]] std::unique_ptr<rs::Lane> SpareRequest::end(const Endpoints* endpoints) {
    std::unique_ptr<Lane> found;
    for (const base::Ref<Link>& link : links_) {
        const std::uint64_t word = request_in(link->own_end(), asking_).word.exchange(0);
        base::Ref<Port> port;
        if ((word & Request::state_mask) == Request::answered)
            port = link->take_spare(static_cast<std::uint32_t>(word) >> 2);
        --link->own_end().open_requests;
        link->stop_showing(socket_);
        if (!port) continue;
        const End* ends = port->header().ends;
        const bool ours = endpoints != nullptr && !found &&
                          ends[link->side()].inode == endpoints->inode &&
                          held_mirror(*link, *endpoints) != 0;
        std::unique_ptr<Lane> lane = lane_on(std::move(port), link);
        if (ours) found = std::move(lane);
    }
    links_.clear();
    return found;
}

[[gnu::hot]] bool any_spare_requested() {
    return Links::any_warm() &&
           !Links::get()
                .warm([](Link& link) { return link.peer_end().open_requests != 0; })
                .empty();
}

std::unique_ptr<rs::Lane> answer_spare_request(const Endpoints& endpoints) {
    const std::uint64_t asking = asking_word(endpoints);
    const auto asks = [asking](Link& link) {
        return link.peer_end().open_requests != 0 &&
               request_in(link.peer_end(), asking).word == asking;
    };
    for (const base::Ref<Link>& link : Links::get().warm(asks)) {
        Request& request = request_in(link->peer_end(), asking);
        if (!endpoints.syn.may_be(std::bit_cast<SynStamp>(request.syn.load()))) continue;
        const std::uint64_t inode = held_mirror(*link, endpoints);
        if (inode == 0) continue;
        base::Ref<Port> port = link->claim_spare();
        if (!port) break;
        End* ends = port->header().ends;
        ends[link->side()].inode = endpoints.inode;
        ends[1 - link->side()].inode = inode;
        const std::uint64_t answer =
            (asking & ~Request::state_mask) | std::uint64_t{port->slot} << 2 | Request::answered;
        std::unique_ptr<Lane> lane = lane_on(std::move(port), link);
        if (!lane || !link->show(endpoints.fd)) break;
        lane->shows(endpoints.fd);
        std::uint64_t expected = asking;
        if (request.word.compare_exchange_strong(expected, answer)) return lane;
    }
    return {};
}

}  // namespace rs::shm
