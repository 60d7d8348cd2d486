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
    static constexpr std::size_t least_lane_ring = least_window;

    // Growth that is `needed`, because bytes have had to wait, stops at those two sizes. It may use
    // all of the limit on pinned memory, and other growth only what can be spared.
    struct Growth {
        std::size_t size = 0;
        bool needed = false;

        explicit operator bool() const { return size != 0; }
    };

    // Fills in the buffers of `setup`, and `words`. 0 or -errno.
    int open(verbs::Domain& domain, const Sizes& sizes, Protocol::Setup& setup, Buffer& words);
    // Fits the limits to a TCP socket's buffer sizes.
    void follow_tcp(std::size_t send_bytes, std::size_t receive_bytes);
    [[nodiscard]] std::size_t limit(Use use) const { return side(use).limit; }

    // How each should grow, if at all. `waiting` bytes did not fit in the ring.
    Growth window_wanted(const Inbound& inbound, bool was_starved);
    [[nodiscard]] Growth window_for_unread(const Inbound& inbound) const;
    Growth ring_wanted(const SendRing& ring, std::size_t waiting);
    [[nodiscard]] bool can_grow(Use use, std::size_t size) const;

    // With no lock held. Empty if memory cannot be pinned.
    static verbs::Memory allocate(verbs::Domain& domain, Use use, Growth growth);
    // Puts `memory` to use, unless it is empty or has been overtaken. That leaves it in `memory`.
    void install(Protocol& protocol, Use use, Growth growth, verbs::Memory& memory);
    // After a failure, growth is not tried until this is called.
    void allow_growth() { window_.refused = ring_.refused = Refused::nothing; }
    [[nodiscard]] bool window_was_refused() const { return window_.refused != Refused::nothing; }
    // Whether needed growth has been refused.
    [[nodiscard]] bool stuck() const {
        return window_.refused == Refused::everything || ring_.refused == Refused::everything;
    }
    // Whether, since the last call, so small a buffer has been used up so often that TCP would
    // have been faster.
    bool was_cramped(const Protocol& protocol);

    void shrink(Protocol& protocol);
    // Takes out a piece that is no longer used, to be freed with no lock held.
    verbs::Memory take_unused(Protocol& protocol);
    [[nodiscard]] bool has_grown() const { return !grown_.empty(); }
    // Once the queue pair is closed. The bytes stay.
    void deregister();

private:
    enum class Refused : std::uint8_t { nothing, comfort, everything };
    struct Side {
        std::size_t limit = 0;
        std::size_t usual_limit = 0;
        Refused refused = Refused::nothing;
        std::uint64_t reviewed_at = 0;
        std::uint64_t lap_start = 0;
        base::Time lap_time{};

        // Whether `size` bytes have gone by since the last lap, and if so whether quickly.
        std::optional<bool> lap(std::uint64_t offset, std::size_t size);
        // The step from `size` towards `wanted`, unless its like has been refused.
        [[nodiscard]] Growth step(std::size_t size, std::size_t wanted, bool waited) const;
        bool was_cramped(std::uint64_t offset, std::size_t size);
    };

    [[nodiscard]] const Side& side(Use use) const { return use == Use::window ? window_ : ring_; }

    verbs::Memory first_;
    std::vector<verbs::Memory> grown_;
    Buffer small_ring_;
    Buffer small_window_;
    bool is_lane_ = false;
    Side window_;
    Side ring_;
    std::size_t unread_window_ = least_window;
};

}  // namespace rs::rc
