// What two processes share. Every field is untrusted input to the process that did not write it.
//
// Changing anything here, or in wire.hpp, needs a new `version`.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace rs::shm {

inline constexpr std::uint32_t version = 1;

// Two cache lines, because CPUs fetch them in pairs.
inline constexpr std::size_t apart = 128;
// The largest page size of a supported CPU, so that a ring's pages can be freed by themselves.
inline constexpr std::size_t region = 64 << 10;

// Bytes go through the main ring, which is small enough to stay in the cache. When the reader
// pauses they go on in the spill ring, which takes as much as TCP's buffers would.
inline constexpr std::size_t main_size = 256 << 10;
inline constexpr std::size_t spill_size = 4 << 20;
inline constexpr std::uint64_t no_spill = ~0ULL;

// One direction. Offsets count its bytes from 0.
struct Pipe {
    // The writer's. It moves `base` and ends a spill only while the pipe is empty.
    alignas(apart) std::atomic<std::uint64_t> written;
    std::atomic<std::uint64_t> base;        // offset of the main ring's first byte
    std::atomic<std::uint64_t> spill_from;  // offset of the spill ring's first byte, or no_spill

    // The reader's offset. Either end stops the pipe by setting `frozen`, which fixes it for good.
    alignas(apart) std::atomic<std::uint64_t> consumed;
    static constexpr std::uint64_t frozen = 1ULL << 63;

    // Set by a sleeper, and cleared by the other end, which then rings the bell.
    alignas(apart) std::atomic<std::uint32_t> reader_armed;
    alignas(apart) std::atomic<std::uint64_t> writer_armed;  // wake at this `consumed`; 0 for never
};

// What one end says of itself.
struct End {
    enum Flag : std::uint32_t {
        granted = 1,
        committed = 2,
        stopped_receiving = 4,
        stopped_sending = 8,
        resending = 16,
        gone = 32,
    };
    alignas(apart) std::atomic<std::uint32_t> flags;
    std::atomic<std::int32_t> cpu;
    std::atomic<std::uint64_t> commit_offset;
    std::atomic<std::uint64_t> receive_buffer;
};

// Side 0 listened at the rendezvous and side 1 dialled. Side n writes pipes[n].
struct Header {
    Pipe pipes[2];
    End ends[2];
};

constexpr std::size_t main_offset(unsigned side) {
    return region + side * main_size;
}
constexpr std::size_t spill_offset(unsigned side) {
    return main_offset(2) + side * spill_size;
}
inline constexpr std::size_t lane_size = spill_offset(2);

// How one process tells the other which of their lanes to look at. A lane has two bits, by the slot
// that the woken process gave it.
struct Bells {
    static constexpr std::uint32_t slots = 32768;
    static constexpr std::uint32_t slots_per_word = 32;
    static constexpr std::uint32_t words = slots / slots_per_word;

    alignas(apart) std::atomic<std::uint32_t> rung;  // a byte is on its way through the link
    std::atomic<std::uint64_t> summary[words / 64];  // which words have bits
    std::atomic<std::uint64_t> bits[words];
};

inline constexpr std::size_t link_size = 2 * sizeof(Bells);

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);
static_assert(sizeof(Pipe) == 512 && sizeof(Header) == 1280 && sizeof(Bells) == 8448);

}  // namespace rs::shm
