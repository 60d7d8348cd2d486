#include "core/shm/link.hpp"

#include <poll.h>
#include <sys/epoll.h>

#include <bit>

#include "core/base/sys.hpp"
#include "core/guest/fork.hpp"

namespace rs::shm {
namespace {

struct OpenLinks {
    guest::Mutex mutex;  // inside a link's
    base::List<Link> list;
};

constinit guest::PerProcess<OpenLinks> open_links;

// Takes the bits that are set, and calls visit(index) for each.
template <typename Visit>
void take_bits(std::atomic<std::uint64_t>& word, Visit visit) {
    if (word.load() == 0) return;
    for (std::uint64_t bits = word.exchange(0); bits != 0; bits &= bits - 1) {
        visit(static_cast<unsigned>(std::countr_zero(bits)));
    }
}

}  // namespace

Link::Link(std::uint64_t id, const PeerProcess& peer, unsigned side, guest::Mapping bells)
    : id_(id), peer_(peer), side_(side), memory_(std::move(bells)) {}

base::Ref<Link> Link::find(const PeerProcess& peer, std::uint64_t id) {
    const guest::Lock lock(open_links->mutex);
    for (Link& link : open_links->list) {
        // A process may be linked to itself, and then holds both ends.
        if (link.peer_ == peer && (id == 0 ? link.side_ == 0 : link.id_ == id && link.side_ == 1)) {
            return base::Ref<Link>(&link);
        }
    }
    return {};
}

int Link::open(guest::Fd& socket) {
    const guest::Lock lock(mutex_);
    socket_ = std::move(socket);
    const int result = watch_.start(socket_.get(), EPOLLIN, reactor::Watch::Queue::bell);
    if (result < 0) return result;
    const guest::Lock list_lock(open_links->mutex);
    open_links->list.push_back(*this);
    return 0;
}

bool Link::add(Port& port) {
    const guest::Lock lock(mutex_);
    if (closed_) return false;
    if (free_slots_.empty()) {
        if (ports_.size() == Bells::slots) return false;
        // So that remove() never allocates.
        if (free_slots_.capacity() <= ports_.size()) free_slots_.reserve(2 * ports_.size() + 1);
        ports_.push_back(nullptr);
        free_slots_.push_back(ports_.size() - 1);
    }
    port.slot = free_slots_.back();
    free_slots_.pop_back();
    ports_[port.slot] = &port;
    return true;
}

void Link::listen(Port& port, Listener& listener) {
    const guest::Lock lock(mutex_);
    port.listener = &listener;
}

void Link::remove(Port& port) {
    const guest::Lock lock(mutex_);
    ports_[port.slot] = nullptr;
    free_slots_.push_back(port.slot);
    if (free_slots_.size() != ports_.size()) return;
    hang_up();
    socket_.reset();
}

void Link::hang_up() {
    if (std::exchange(closed_, true)) return;
    {
        const guest::Lock lock(open_links->mutex);
        open_links->list.remove(*this);
    }
    watch_.stop();
    retry_.cancel();
    for (Port* port : ports_) {
        if (port == nullptr) continue;
        port->peer_gone = true;
        if (port->listener != nullptr) port->listener->attention();
    }
}

void Link::ring(std::uint32_t peer_slot, Bell bell) {
    Bells& bells = bells_of(1 - side_);
    const std::uint32_t word = peer_slot / Bells::slots_per_word;
    bells.bits[word].fetch_or(
        1ULL << (peer_slot % Bells::slots_per_word * 2 + static_cast<unsigned>(bell)));
    bells.summary[word / 64].fetch_or(1ULL << word % 64);
    // Pairs with answer(), which clears `rung` before it takes the bits.
    if (bells.rung.exchange(1) == 0) send_byte();
}

// Nobody rings again until this byte has arrived, so a shortage must not lose it.
void Link::send_byte() {
    const long result = sys::call(SYS_sendto, socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (result < 0 && result != -EPIPE && result != -ECONNRESET)
        retry_.post_after(std::chrono::milliseconds(1));
}

void Link::check_peer() {
    const guest::Lock lock(mutex_);
    pollfd state{socket_.get(), 0, 0};
    const timespec at_once{};
    if (!closed_ && sys::call(SYS_ppoll, &state, 1, &at_once, nullptr, 0) > 0) hang_up();
}

void Link::answer() {
    const guest::Lock lock(mutex_);
    if (closed_) return;
    char byte = 0;
    const long result = sys::call(SYS_recvfrom, socket_.get(), &byte, 1, MSG_DONTWAIT);
    if (result <= 0 && result != -EAGAIN) {
        hang_up();
        return;
    }
    bells_of(side_).rung = 0;
    dispatch();
}

void Link::dispatch() {
    Bells& bells = bells_of(side_);
    for (std::size_t group = 0; group < std::size(bells.summary); ++group) {
        take_bits(bells.summary[group], [&](unsigned index) {
            const std::size_t word = group * 64 + index;
            take_bits(bells.bits[word], [&](unsigned bit) {
                const std::size_t slot = word * Bells::slots_per_word + bit / 2;
                Listener* listener = slot < ports_.size() && ports_[slot] != nullptr
                                         ? ports_[slot]->listener
                                         : nullptr;
                if (listener == nullptr) return;
                if (static_cast<Bell>(bit % 2) == Bell::wake) {
                    listener->wake();
                } else {
                    listener->attention();
                }
            });
        });
    }
}

}  // namespace rs::shm
