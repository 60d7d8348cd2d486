#include "core/rc/buffers.hpp"

#include <bit>

namespace rs::rc {
namespace {

constexpr std::size_t page = 4096;
constexpr std::size_t small_ring_size = page;
constexpr std::size_t least_small_window = 2048;
constexpr std::size_t default_limit = 4U << 20;
constexpr std::size_t largest_limit = 256U << 20;
constexpr std::size_t growth = 4;
// A buffer that limits the rate is used up once a round trip, which is well below this.
constexpr auto quick_lap = std::chrono::milliseconds(20);

constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
    return (size + unit - 1) / unit * unit;
}

Buffer buffer_of(const verbs::Memory& memory) {
    return {memory.data(), memory.size(), memory.lkey(), memory.rkey()};
}

std::size_t window_limit(std::size_t wanted) {
    return round_up(std::min(wanted, largest_limit), page);
}

std::size_t ring_limit(std::size_t wanted) {
    return std::bit_ceil(std::min(wanted, largest_limit));
}

// Growth stops at the least size on its way, in case no more can be pinned.
std::size_t next_size(std::size_t size, std::size_t wanted, std::size_t limit) {
    return std::min({wanted, size < Buffers::least_window ? Buffers::least_window : wanted, limit});
}

}  // namespace

int Buffers::open(verbs::Domain& domain, const Sizes& sizes, Protocol::Setup& setup,
                  Buffer& words) {
    window_.limit = window_limit(sizes.receive_bytes.value_or(default_limit));
    ring_.limit = std::max(ring_limit(sizes.send_bytes.value_or(default_limit)), small_ring_size);
    window_.usual_limit = window_.limit;
    ring_.usual_limit = ring_.limit;

    const std::size_t table_bytes = Protocol::table_bytes(setup.iomap_entries);
    const std::size_t fixed = round_up(small_ring_size + table_bytes + words.size, 128);
    const std::size_t size = round_up(fixed + least_small_window, page);
    if (const int error = first_.open(domain, size, verbs::Access::remote_write)) return error;
    const Buffer all = buffer_of(first_);
    setup.ring = small_ring_ = all.part(0, small_ring_size);
    setup.tables = all.part(small_ring_size, table_bytes);
    words = all.part(small_ring_size + table_bytes, words.size);
    setup.window = setup.small_window = small_window_ = all.part(fixed, size - fixed);

    // A native stream has no sender's buffer to make up for a small start.
    const std::size_t start = std::min(least_window, window_.limit);
    if (!setup.lane && start > small_window_.size) {
        if (verbs::Memory memory = allocate(domain, Use::window, start)) {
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

bool Buffers::can_grow(Use use, std::size_t size) const {
    return !side(use).stuck && size < side(use).limit;
}

std::size_t Buffers::window_wanted(const Inbound& inbound, bool was_starved) {
    const std::size_t size = inbound.window().size;
    if (!can_grow(Use::window, size)) return 0;
    const std::optional<bool> quick = window_.lap(inbound.consumed(), size);
    if (!quick || !(*quick || was_starved)) return 0;
    return next_size(size, std::bit_ceil(size) * growth, window_.limit);
}

std::size_t Buffers::window_needed(const Inbound& inbound) const {
    const std::size_t needed = std::min(unread_window_, window_.limit);
    const std::size_t size = inbound.window().size;
    if (!inbound.starved() || window_.stuck || size >= needed) return 0;
    return next_size(size, std::max(size * growth, least_window), needed);
}

std::size_t Buffers::ring_wanted(const SendRing& ring, std::size_t waiting) {
    const std::size_t size = ring.memory().size;
    if (!can_grow(Use::ring, size)) return 0;
    // A small ring costs completions and reports even when it is never full.
    if (waiting == 0 && (size >= least_lane_ring / 2 || ring_.lap(ring.written(), size) != true)) {
        return 0;
    }
    const std::size_t wanted = std::max(size * growth, std::bit_ceil(ring.used() + waiting));
    return next_size(size, wanted, ring_.limit);
}

verbs::Memory Buffers::allocate(verbs::Domain& domain, Use use, std::size_t size) {
    verbs::Memory memory;
    if (size <= least_window || verbs::api().pinning().can_spare(size)) {
        memory.open(domain, size,
                    use == Use::window ? verbs::Access::remote_write : verbs::Access::local_read);
    }
    return memory;
}

void Buffers::install(Protocol& protocol, Use use, verbs::Memory& memory) {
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
    (use == Use::window ? window_ : ring_).stuck = true;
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
