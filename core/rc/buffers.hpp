// A connection's registered memory, and when it grows.
//
// Each piece is a fresh mapping in the connection's own domain, so a peer reaches only that
// memory and never sees another's bytes. An idle connection keeps just the first piece.
#pragma once

#include <vector>

#include "core/base/clock.hpp"
#include "core/rc/protocol.hpp"
#include "core/verbs/memory.hpp"

namespace rs::rc {

class Buffers {
public:
    enum class Use : std::uint8_t { window, ring };

    // What a reader that is not reading takes in, as TCP does by default.
    static constexpr std::size_t least_window = 131072;
    // A lane that cannot pin a ring of this size would block programs that TCP does not.
    static constexpr std::size_t least_lane_ring = least_window;

    // Fills in the buffers of `setup`, and `words`. 0 or -errno.
    int open(verbs::Domain& domain, const Sizes& sizes, Protocol::Setup& setup, Buffer& words);
    // Fits the limits to a TCP socket's buffer sizes.
    void follow_tcp(std::size_t send_bytes, std::size_t receive_bytes);
    [[nodiscard]] std::size_t limit(Use use) const { return side(use).limit; }

    // The size that each should grow to, or 0. `waiting` bytes did not fit in the ring.
    std::size_t window_wanted(const Inbound& inbound, bool was_starved);
    [[nodiscard]] std::size_t window_needed(const Inbound& inbound) const;
    std::size_t ring_wanted(const SendRing& ring, std::size_t waiting);
    [[nodiscard]] bool can_grow(Use use, std::size_t size) const;

    // With no lock held. Empty if memory cannot be pinned.
    static verbs::Memory allocate(verbs::Domain& domain, Use use, std::size_t size);
    // Puts `memory` to use, unless it is empty or has been overtaken. That leaves it in `memory`.
    void install(Protocol& protocol, Use use, verbs::Memory& memory);
    // After a failure, growth is not tried until this is called.
    void allow_growth() { window_.stuck = ring_.stuck = false; }
    [[nodiscard]] bool stuck(Use use) const { return side(use).stuck; }

    void shrink(Protocol& protocol);
    // Takes out a piece that is no longer used, to be freed with no lock held.
    verbs::Memory take_unused(Protocol& protocol);
    [[nodiscard]] bool has_grown() const { return !grown_.empty(); }
    // Once the queue pair is closed. The bytes stay.
    void deregister();

private:
    struct Side {
        std::size_t limit = 0;
        std::size_t usual_limit = 0;
        bool stuck = false;
        std::uint64_t lap_start = 0;
        base::Time lap_time{};

        // Whether `size` bytes have gone by since the last lap, and if so whether quickly.
        std::optional<bool> lap(std::uint64_t offset, std::size_t size);
    };

    [[nodiscard]] const Side& side(Use use) const { return use == Use::window ? window_ : ring_; }

    verbs::Memory first_;
    std::vector<verbs::Memory> grown_;
    Buffer small_ring_;
    Buffer small_window_;
    Side window_;
    Side ring_;
    std::size_t unread_window_ = least_window;
};

}  // namespace rs::rc
