#include "core/rc/buffers.hpp"

#include <sys/auxv.h>

#include <bit>

#include "core/guest/headroom.hpp"

namespace rs::rc {
namespace {

// It is also the source and the target of a trial, which is of the largest MTU.
constexpr std::size_t small_ring_size = 4096;
constexpr std::size_t least_small_window = 2048;
constexpr std::size_t default_limit = 4U << 20;
constexpr std::size_t largest_limit = 256U << 20;
constexpr std::size_t growth_factor = 4;
// Below this size, a buffer that is used up this often between two reviews holds a lane to less
// than TCP's rate.
constexpr std::size_t least_useful = 65536;
constexpr std::size_t cramped_laps = 8;
// A buffer that limits the rate is used up once a round trip, which is well below this.
constexpr auto quick_lap = std::chrono::milliseconds(20);

constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
    return (size + unit - 1) / unit * unit;
}

Buffer buffer_of(const verbs::Memory& memory) {
    return {memory.data(), memory.size(), memory.lkey(), memory.rkey()};
}

std::size_t window_limit(std::size_t wanted) {
    return round_up(std::min(wanted, largest_limit), small_ring_size);
}

std::size_t ring_limit(std::size_t wanted) {
    return std::bit_ceil(std::min(wanted, largest_limit));
}

}  // namespace

int Buffers::open(verbs::Domain& domain, const Sizes& sizes, Protocol::Setup& setup,
                  Buffer& words) {
    window_.limit = window_limit(sizes.receive_bytes.value_or(default_limit));
    ring_.limit = std::max(ring_limit(sizes.send_bytes.value_or(default_limit)), small_ring_size);
    window_.usual_limit = window_.limit;
    ring_.usual_limit = ring_.limit;

    const std::size_t table_bytes = Protocol::table_bytes(setup.iomap_entries);
    const std::size_t ring_at = round_up(table_bytes + words.size, 128);
    const std::size_t fixed = ring_at + small_ring_size;
    // Whole pages are pinned, so the window may as well have the rest.
    const std::size_t size = round_up(fixed + least_small_window, getauxval(AT_PAGESZ));
    if (const int error = first_.open(domain, size, verbs::Access::remote_write)) return error;
    const Buffer all = buffer_of(first_);
    setup.tables = all.part(0, table_bytes);
    words = all.part(table_bytes, words.size);
    setup.ring = small_ring_ = all.part(ring_at, small_ring_size);
    setup.window = setup.small_window = small_window_ = all.part(fixed, size - fixed);
    is_lane_ = setup.lane.has_value();
    if (!is_lane_) unread_window_ = window_.limit;

    // A native stream has no sender's buffer to make up for a small start.
    const std::size_t start = std::min(least_window, window_.limit);
    if (!is_lane_ && start > small_window_.size) {
        if (verbs::Memory memory = allocate(domain, Use::window, {start, false})) {
            setup.window = buffer_of(grown_.emplace_back(std::move(memory)));
        }
    }
    return 0;
}

void Buffers::follow_tcp(std::size_t send_bytes, std::size_t receive_bytes) {
    // The kernel's own tuning never goes below these, so the program has asked for little.
    constexpr std::size_t least_tuned_send = 46080;
    constexpr std::size_t least_tuned_receive = 87380;
    ring_.limit = std::max(send_bytes < least_tuned_send ? 0 : ring_.usual_limit,
                           ring_limit(std::max(send_bytes, least_lane_ring)));
    unread_window_ = window_limit(std::max(receive_bytes, least_window));
    window_.limit =
        std::max(receive_bytes < least_tuned_receive ? 0 : window_.usual_limit, unread_window_);
}

std::optional<bool> Buffers::Side::lap(std::uint64_t offset, std::size_t size) {
    if (offset - lap_start < size) return {};
    lap_start = offset;
    const base::Time now = base::now();
    return now - std::exchange(lap_time, now) < quick_lap;
}

// Growth stops at the least size on its way, in case no more can be pinned.
Buffers::Growth Buffers::Side::step(std::size_t size, std::size_t wanted, bool waited) const {
    const bool needed = waited && size < least_window;
    if (size >= limit || refused >= (needed ? Refused::everything : Refused::comfort)) return {};
    return {std::min({wanted, size < least_window ? least_window : wanted, limit}), needed};
}

bool Buffers::Side::was_cramped(std::uint64_t offset, std::size_t size) {
    const std::uint64_t from = std::exchange(reviewed_at, offset);
    return refused == Refused::everything && size < least_useful &&
           offset >= from + cramped_laps * size;
}

bool Buffers::was_cramped(const Protocol& protocol) {
    const Inbound& inbound = protocol.inbound();
    const bool window = window_.was_cramped(inbound.consumed(), inbound.window().size);
    return ring_.was_cramped(protocol.ring().posted(), protocol.ring().memory().size) || window;
}

bool Buffers::can_grow(Use use, std::size_t size) const {
    return static_cast<bool>(side(use).step(size, 2 * size, true));
}

Buffers::Growth Buffers::window_wanted(const Inbound& inbound, bool was_starved) {
    const std::size_t size = inbound.window().size;
    if (size >= window_.limit) return {};
    const std::optional<bool> quick = window_.lap(inbound.consumed(), size);
    if (!quick || !(*quick || was_starved)) return {};
    return window_.step(size, std::bit_ceil(size) * growth_factor, was_starved);
}

// A lane's sender can give TCP what its reader leaves unread. A native one has only this.
Buffers::Growth Buffers::window_for_unread(const Inbound& inbound) const {
    const std::size_t size = inbound.window().size;
    if (!inbound.starved() || size >= unread_window_) return {};
    const std::size_t wanted = std::max(size * growth_factor, least_window);
    return window_.step(size, std::min(wanted, unread_window_), !is_lane_);
}

Buffers::Growth Buffers::ring_wanted(const SendRing& ring, std::size_t waiting) {
    const std::size_t size = ring.memory().size;
    // A small ring costs completions and reports even when it is never full.
    if (waiting == 0 && (size >= least_lane_ring / 2 || ring_.lap(ring.written(), size) != true)) {
        return {};
    }
    const std::size_t wanted = std::max(size * growth_factor, std::bit_ceil(ring.used() + waiting));
    return ring_.step(size, wanted, waiting != 0);
}

verbs::Memory Buffers::allocate(verbs::Domain& domain, Use use, Growth growth) {
    verbs::Memory memory;
    if (growth.needed ||
        (verbs::api().pinning().can_spare(growth.size) && guest::can_spare_memory(growth.size))) {
        memory.open(domain, growth.size,
                    use == Use::window ? verbs::Access::remote_write : verbs::Access::local_read);
    }
    return memory;
}

void Buffers::install(Protocol& protocol, Use use, Growth growth, verbs::Memory& memory) {
    const Buffer& current =
        use == Use::window ? protocol.inbound().window() : protocol.ring().memory();
    if (memory && memory.size() <= current.size) return;
    if (use == Use::ring && protocol.stopped_sending()) return;
    try {
        if (memory) {
            const Buffer buffer = buffer_of(grown_.emplace_back(std::move(memory)));
            return use == Use::window ? protocol.set_window(buffer) : protocol.set_ring(buffer);
        }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): as when it is empty
    }
    Refused& refused = (use == Use::window ? window_ : ring_).refused;
    refused = std::max(refused, growth.needed ? Refused::everything : Refused::comfort);
}

void Buffers::shrink(Protocol& protocol) {
    if (protocol.inbound().window().data != small_window_.data) protocol.shrink_window();
    const SendRing& ring = protocol.ring();
    if (protocol.stopped_sending()) return;
    if (ring.memory().data != small_ring_.data && ring.used() == 0) protocol.set_ring(small_ring_);
}

verbs::Memory Buffers::take_unused(Protocol& protocol) {
    if (protocol.ring().uses_old_memory()) return {};
    for (verbs::Memory& memory : grown_) {
        if (memory.data() == protocol.ring().memory().data ||
            memory.data() == protocol.inbound().window().data ||
            protocol.inbound().uses(memory.data(), memory.size())) {
            continue;
        }
        std::swap(memory, grown_.back());
        verbs::Memory unused = std::move(grown_.back());
        grown_.pop_back();
        return unused;
    }
    return {};
}

void Buffers::deregister() {
    first_.deregister();
    for (verbs::Memory& memory : grown_) memory.deregister();
}

}  // namespace rs::rc
