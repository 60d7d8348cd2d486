#include "core/shm/link.hpp"

#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>

#include "core/base/sys.hpp"
#include "core/base/tuning.hpp"
#include "core/guest/headroom.hpp"
#include "core/shm/links.hpp"
#include "core/shm/wire.hpp"

namespace rs::shm {

namespace {

template <typename Wanted>
base::Ref<Port> take_last(std::vector<base::Ref<Port>>& ports, Wanted wanted) {
    const auto place =
        std::find_if(ports.rbegin(), ports.rend(), [&](const auto& port) { return wanted(*port); });
    if (place == ports.rend()) return {};
    base::Ref<Port> port = std::move(*place);
    ports.erase(std::next(place).base());
    return port;
}

}  // namespace

class Link::OwnBell final : public reactor::Bell {
public:
    OwnBell(Link& link, unsigned number)
        : Bell(link.own_end().chimes[number].state), link_(&link), number_(number) {}

    // Sends the peer the other end of a new socket pair. Returns 0 or -errno.
    int open() {
        guest::Fd far_end;
        int result = open_pair(socket_, far_end);
        if (result == 0) result = send_on_link(link_->ringer_.connection(), number_, far_end.get());
        if (result < 0) socket_.reset();
        return result;
    }

    // The set is remembered even if it cannot be joined, so that it is not tried again.
    void join(reactor::BellSet& set) {
        set_ = base::Ref<reactor::BellSet>(&set);
        joined_ = socket_ && set.add(*this) == 0;
    }
    void close() {
        if (std::exchange(joined_, false)) set_->remove(*this);
        socket_.reset();
    }
    [[nodiscard]] bool joined() const { return joined_; }
    [[nodiscard]] bool is_free() const { return set_->closed(); }

    void answer() override {
        const guest::Lock lock(link_->mutex_);
        link_->dispatch(number_);
    }

private:
    base::Ref<Link> link_;
    base::Ref<reactor::BellSet> set_;
    const unsigned number_;
    bool joined_ = false;
};

Link::Link(std::uint64_t id, const PeerProcess& peer, unsigned side, guest::Mapping memory)
    : id_(id), peer_(peer), side_(side), memory_(std::move(memory)), ringer_(*this, peer_end()) {
    // The side that made the memory does this before the other can see it.
    if (side == 0)
        own_end().chimes[0].state = peer_end().chimes[0].state = reactor::Bell::unwatched;
}

Link::~Link() = default;

int Link::open(guest::Fd& socket, Claims& claims) {
    const guest::Lock lock(mutex_);
    claims_ = std::move(claims);
    ringer_.install(0, std::move(socket));
    const int result = watch_.start(ringer_.connection(), EPOLLIN, reactor::Watch::Queue::inbox);
    if (result < 0) return result;
    Links::get().add(*this);
    stay_warm();
    return 0;
}

bool Link::add(Port& port) {
    const guest::Lock lock(mutex_);
    return take_slot(port);
}

bool Link::take_slot(Port& port) {
    if (closed_) return false;
    if (free_slots_.empty()) {
        if (ports_.size() == Chimes::slots) return false;
        try {
            // So that remove() and keep_spare() never allocate.
            if (free_slots_.capacity() <= ports_.size()) {
                spares_.reserve(2 * ports_.size() + 1);
                free_slots_.reserve(2 * ports_.size() + 1);
            }
            ports_.push_back(nullptr);
        } catch (const std::bad_alloc&) {
            return false;
        }
        free_slots_.push_back(ports_.size() - 1);
    }
    port.slot = free_slots_.back();
    free_slots_.pop_back();
    ports_[port.slot] = &port;
    ++port_count_;
    port.header().slots[side_] = port.slot + 1;
    if (watch_.started()) stay_warm();
    return true;
}

void Link::listen(Port& port, Listener& listener) {
    const guest::Lock lock(mutex_);
    port.listener = &listener;
}

void Link::remove(Port& port) {
    const guest::Lock lock(mutex_);
    free_slot(port);
}

void Link::free_slot(Port& port) {
    ports_[port.slot] = nullptr;
    free_slots_.push_back(port.slot);
    if (--port_count_ != 0) return;
    hang_up();
    ringer_.close();
    for (base::Ref<OwnBell>& bell : bells_) {
        if (bell) std::exchange(bell, {})->close();
    }
}

void Link::hang_up() {
    if (std::exchange(closed_, true)) return;
    Links::get().remove(*this);
    Links::get().expiry().cancel(expiry_);
    watch_.stop();
    claims_.close();
    for (Port* port : ports_) {
        if (port == nullptr) continue;
        port->peer_gone = true;
        if (port->listener != nullptr) port->listener->attention();
    }
    for (; !spares_.empty(); spares_.pop_back()) free_slot(*spares_.back());
}

void Link::check_peer() {
    const guest::Lock lock(mutex_);
    if (!closed_ && sys::events_now(ringer_.connection(), 0) != 0) hang_up();
}

// Spare lanes.

bool Link::show(int socket) {
    const guest::Lock lock(mutex_);
    return claims_.add(socket) == 0;
}

void Link::stop_showing(int socket) {
    const guest::Lock lock(mutex_);
    claims_.remove(socket);
}

bool Link::peer_holds(const Mirror& mirror) {
    const guest::Lock lock(mutex_);
    return claims_.check_peer(mirror.inode) == 0;
}

void Link::keep_spare(base::Ref<Port> port) {
    const guest::Lock lock(mutex_);
    port->listener = nullptr;
    port->is_stale = false;
    // A search that was cancelled has left it unopened.
    if (!watch_.started() ||
        (port->header().spare.fetch_or(Header::released_by(side_)) & Header::dropped) != 0)
        return free_slot(*port);
    spares_.push_back(std::move(port));
    stay_warm();
}

void Link::stay_warm() {
    if (std::exchange(was_used_, true)) return;
    Links::get().expiry().post(expiry_);
    Links::get().set_warm(*this, true);
}

base::Ref<Port> Link::claim_spare() {
    base::Ref<Port> port;
    {
        const guest::Lock lock(mutex_);
        port = take_last(spares_, [](Port& spare) {
            std::uint32_t released = Header::released_by(0) | Header::released_by(1);
            return spare.header().spare.compare_exchange_strong(released, 0);
        });
    }
    if (!port) return send_new_port();
    Header& header = port->header();
    header.reset();
    // If the peer has dropped it meanwhile, the reset may have erased its word of that.
    if ((header.spare & Header::dropped) != 0) header.ends[1 - side_].gone = 1;
    return port;
}

base::Ref<Port> Link::send_new_port() {
    guest::Fd file;
    guest::Mapping memory;
    if (!guest::could_spare_mappings() || !guest::can_spare_memory(tuning::idle_lane_size) ||
        create_lane_memory(file, memory) < 0) {
        return {};
    }
    base::Ref<Port> port = base::make_ref<Port>(std::move(memory));
    const guest::Lock lock(mutex_);
    if (!port || !take_slot(*port)) return {};
    if (send_on_link(ringer_.connection(), 0, file.get()) == 0) return port;
    free_slot(*port);
    return {};
}

base::Ref<Port> Link::take_spare(std::uint32_t peer_slot) {
    const auto is_claimed = [&](Port& spare) {
        const Header& header = spare.header();
        return header.slots[1 - side_] == peer_slot + 1 &&
               (header.spare & Header::released_by(side_)) == 0;
    };
    const guest::Lock lock(mutex_);
    // A new one may still be in the socket, behind at most one for each other request.
    for (std::size_t left = std::size(own_end().requests) + LinkEnd::most_bells; left != 0;
         --left) {
        if (base::Ref<Port> port = take_last(spares_, is_claimed)) return port;
        if (receive() < 0) break;
    }
    return {};
}

void Link::expire_spares(bool all) {
    if (!all) guest::review_mappings();
    std::vector<base::Ref<Port>> expired;  // unmapped after the lock is released
    const guest::Lock lock(mutex_);
    if (closed_) return;
    const auto fresh =
        std::ranges::find_if(spares_, [all](const auto& port) { return !all && !port->is_stale; });
    expired.assign(spares_.begin(), fresh);
    spares_.erase(spares_.begin(), fresh);
    for (const base::Ref<Port>& port : spares_) port->is_stale = true;
    if ((std::exchange(was_used_, false) && !all) || !spares_.empty()) {
        Links::get().expiry().post(expiry_);
    } else {
        Links::get().expiry().cancel(expiry_);
        Links::get().set_warm(*this, false);
    }
    for (const base::Ref<Port>& port : expired) {
        // The peer may have claimed it for a connection on which our program has made no call.
        Header& header = port->header();
        if ((header.spare.fetch_or(Header::dropped) & Header::released_by(side_)) == 0) {
            header.ends[side_].gone = 1;
            header.changes.fetch_add(1);
            ring(0, *port, Signal::attention);
        }
        free_slot(*port);
    }
}

// Bells.

unsigned Link::bell_for(reactor::BellSet& set) {
    const unsigned count = bell_count_;
    unsigned bell = 1;
    while (bell < count && bell_sets_[bell].load(std::memory_order_relaxed) != &set) ++bell;
    if (BOOST_UNLIKELY(bell == count)) {
        const guest::Lock lock(mutex_);
        bell = assign_bell(set);
    }
    return bell != 0 && bells_[bell]->joined() && (own_end().installed & 1U << bell) != 0 ? bell
                                                                                          : 0;
}

unsigned Link::assign_bell(reactor::BellSet& set) {
    if (closed_ || set.closed()) return 0;
    unsigned bell = LinkEnd::most_bells;
    for (unsigned other = 1; other < bell_count_; ++other) {
        if (bell_sets_[other] == &set) return other;
        if (bells_[other]->is_free()) bell = other;
    }
    if (bell == LinkEnd::most_bells) {
        bell = bell_count_;
        if (bell == LinkEnd::most_bells ||
            !guest::populate(&own_end().chimes[bell], sizeof(Chimes)))
            return 0;
        bells_[bell] = base::make_ref<OwnBell>(*this, bell);
        if (!bells_[bell]) return 0;
        bells_[bell]->open();
    }
    // First, because joining may free the last set, and its address be used again.
    bell_sets_[bell] = nullptr;
    bells_[bell]->join(set);
    bell_sets_[bell] = &set;
    if (bell == bell_count_) ++bell_count_;
    return bell;
}

void Link::on_readable() {
    const guest::Lock lock(mutex_);
    receive();
}

int Link::receive() {
    if (closed_) return -ECONNRESET;
    LinkMessage message;
    const bool wants_lane = own_end().open_requests != 0 &&
                            spares_.size() < std::size(own_end().requests) &&
                            guest::could_spare_mappings();
    const int result = receive_on_link(ringer_.connection(), wants_lane, message);
    if (result == -EAGAIN) return result;
    if (result < 0) {
        hang_up();
    } else if (message.socket) {
        ringer_.install(message.bell, std::move(message.socket));
    } else if (message.lane && guest::can_spare_memory(tuning::idle_lane_size)) {
        base::Ref<Port> port = base::make_ref<Port>(std::move(message.lane));
        if (port && take_slot(*port)) spares_.push_back(std::move(port));
    } else {
        own_end().chimes[0].state = reactor::Bell::unwatched;
        dispatch(0);
    }
    return result;
}

void Link::dispatch(unsigned bell) {
    Chimes& chimes = own_end().chimes[bell];
    const std::size_t groups = ports_.size() / (64 * Chimes::slots_per_word) + 1;
    for (std::size_t group = 0; group < std::min(groups, std::size(chimes.summary)); ++group) {
        take_bits(chimes.summary[group], [&](unsigned index) {
            const std::size_t word = group * 64 + index;
            take_bits(chimes.bits[word], [&](unsigned bit) {
                const std::size_t slot = word * Chimes::slots_per_word + bit / 2;
                Listener* listener = slot < ports_.size() && ports_[slot] != nullptr
                                         ? ports_[slot]->listener
                                         : nullptr;
                if (listener == nullptr) return;
                if (static_cast<Signal>(bit % 2) == Signal::wake) {
                    listener->wake();
                } else {
                    listener->attention();
                }
            });
        });
    }
}

}  // namespace rs::shm
