// What two processes share. Every field is untrusted input to the process that did not write it.
//
// Changing anything here, or in wire.hpp, needs a new `version`.
#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <new>

#include "core/socket/shared_lane.hpp"

namespace rs::shm {

inline constexpr std::uint32_t version = 7;

// Two cache lines, because CPUs fetch them in pairs.
inline constexpr std::size_t apart = 128;
// The largest page size of a supported CPU, so that a ring's pages can be freed by themselves.
inline constexpr std::size_t region = 64 << 10;

// Bytes go through the main ring, which is small enough to stay in the cache. When the reader
// pauses they go on in the spill ring, up to the sender's limit.
inline constexpr std::size_t main_size = 256 << 10;
inline constexpr std::size_t spill_size = 4 << 20;
inline constexpr std::uint64_t no_spill = ~0ULL;

// The ways in which an end wants to be woken: bit n for its bell n, and one for its futex.
using Alarms = std::uint32_t;
inline constexpr Alarms futex_alarm = 1U << 31;

// One direction. Offsets count its bytes from 0.
struct Pipe {
    // The writer's. It moves `base` and ends a spill only while the pipe is empty.
    alignas(apart) std::atomic<std::uint64_t> written;
    std::atomic<std::uint64_t> base;        // offset of the main ring's first byte
    std::atomic<std::uint64_t> spill_from;  // offset of the spill ring's first byte, or no_spill
    std::atomic<std::uint64_t> tcp_offset;  // where in the TCP stream the unread bytes belong
    // When the first few unread writes were made, if the reader wants to know: see Stamps.
    std::atomic<std::uint64_t> stamps[4];
    // In `written`. Any holder of either end may set it, and every later write then fails.
    static constexpr std::uint64_t closed = 1ULL << 63;

    // Whoever moves this, by compare-and-swap, has taken the bytes.
    alignas(apart) std::atomic<std::uint64_t> consumed;
    // In `consumed`, while a resend has the unread bytes. It ends by moving `tcp_offset`, and then
    // `consumed`, past those that TCP took.
    static constexpr std::uint64_t claimed = 1ULL << 63;
    // The word then names the resend's turn, and has only the low half of the offset.
    static constexpr std::uint64_t claim_of(std::uint64_t offset, unsigned turn) {
        return claimed | std::uint64_t{turn} << 32 | static_cast<std::uint32_t>(offset);
    }
    static constexpr unsigned turn_in(std::uint64_t word) { return (word & ~claimed) >> 32; }
    static constexpr std::uint64_t offset_in(std::uint64_t word, std::uint64_t written) {
        return (word & claimed) == 0 ? word : written - static_cast<std::uint32_t>(written - word);
    }

    // Set by a sleeper, and taken by the other end, which then sounds them.
    alignas(apart) std::atomic<Alarms> reader_alarms;
    std::atomic<std::uint32_t> wants_stamps;
    alignas(apart) std::atomic<Alarms> writer_alarms;
    std::atomic<std::uint64_t> room_wanted;  // sound those at this `consumed`; 0 for never

    // The reading end's.
    alignas(apart) std::atomic<std::uint64_t> tcp_read;
    std::atomic<std::uint32_t> granted_at;
    std::atomic<std::uint32_t> grants;
    // The writing end's.
    std::atomic<std::uint32_t> commits;
    std::atomic<std::uint32_t> ended_epochs;
    // Whether the socket's zero linger is only ours. Once sending has ended, it never is again.
    enum Guard : std::uint32_t { unguarded, guarded, guard_ended };
    std::atomic<Guard> guard;
    // For a resend that is cut short: `tcp_offset` less `consumed`, and where it began. Within an
    // epoch these two only fall and `tcp_offset` only rises, so a holder that continues after a
    // stop cannot put back an old value.
    std::atomic<std::uint64_t> skew;
    std::atomic<std::uint64_t> resent_from;
    static constexpr std::uint64_t not_resent = INT64_MAX;
    SharedLane::Turns turns;

    // Whether nobody can need its bytes again, not even to recover a resend.
    [[nodiscard]] bool is_spent() const {
        const std::uint64_t end = written;
        return (end & closed) != 0 && consumed == (end & ~closed) &&
               (guard != guarded || resent_from >= (end & ~closed));
    }
};

// What the process that made one end says of itself.
struct End {
    alignas(apart) std::atomic<std::int32_t> cpu;
    std::atomic<std::uint32_t> is_quick;  // see Spinner::is_quick; as of its last wait on that CPU
    std::atomic<std::uint32_t> gone;
    std::atomic<std::uint32_t> retired;
    std::atomic<std::uint32_t> has_elders;
    std::atomic<std::uint32_t> deeds;  // of any of its holders: see SharedLane::Deed
    std::atomic<std::uint64_t> inode;  // of its TCP socket, if the lane was a spare
};

// Side 0 listened at the rendezvous and side 1 dialled. Side n writes pipes[n].
struct Header {
    Pipe pipes[2];
    End ends[2];
    // Grows after every change but those of bytes, so that a poll needs one load for them all.
    alignas(apart) std::atomic<std::uint32_t> changes;

    // The rest outlasts a connection. Each end's blocked threads sleep on its futex.
    alignas(apart) std::atomic<std::uint32_t> futexes[2];
    std::atomic<std::uint32_t> slots[2];  // each end's slot on the link, plus 1; 0 until it has one
    // Once both ends have released the memory, either may claim it by clearing this.
    std::atomic<std::uint32_t> spare;
    static constexpr std::uint32_t released_by(unsigned side) { return 1U << side; }
    static constexpr std::uint32_t dropped = 4;

    // For the end that has claimed it.
    void reset() {
        for (Pipe& pipe : pipes) new (&pipe) Pipe();
        for (End& end : ends) new (&end) End();
    }
};

constexpr std::size_t main_offset(unsigned side) {
    return region + side * main_size;
}
constexpr std::size_t spill_offset(unsigned side) {
    return main_offset(2) + side * spill_size;
}
inline constexpr std::size_t lane_size = spill_offset(2);

enum class Signal : std::uint8_t { wake, attention };

// What one bell has been rung for. A lane has a bit for each Signal, by the slot that the woken
// process gave it.
struct Chimes {
    static constexpr std::uint32_t slots = 32768;
    static constexpr std::uint32_t slots_per_word = 32;
    static constexpr std::uint32_t words = slots / slots_per_word;

    alignas(apart) std::atomic<std::uint32_t> state;  // a reactor::Bell::State
    std::atomic<std::uint64_t> summary[words / 64];   // which words have bits
    std::atomic<std::uint64_t> bits[words];
};

// Takes the bits that are set, and calls visit(index) for each.
template <typename Word, typename Visit>
void take_bits(std::atomic<Word>& word, Visit visit) {
    if (word.load() == 0) return;
    for (Word bits = word.exchange(0); bits != 0; bits &= bits - 1)
        visit(static_cast<unsigned>(std::countr_zero(bits)));
}

// A client's request for a spare lane.
struct Request {
    // The client's port (16 bits), the server's (16), the server's slot for the lane (30), and one
    // of these (2). 0 if it is free.
    enum : std::uint64_t { asking = 1, answered = 2, being_written = 3, state_mask = 3 };
    std::atomic<std::uint64_t> word;
    std::atomic<std::uint64_t> syn;  // a SynStamp
};

// One process's half of a link. Most of it is never touched.
struct LinkEnd {
    static constexpr unsigned most_bells = 31;
    static constexpr std::uint64_t service_bit(std::uint16_t port) { return 1ULL << port % 61; }

    alignas(apart) std::atomic<Alarms> installed;  // its bells for which the peer has a socket
    std::atomic<std::uint64_t> services;           // the ports on which it has been the server
    alignas(apart) std::atomic<std::uint32_t> open_requests;
    Request requests[512];
    Chimes chimes[most_bells];
};

inline constexpr std::size_t link_size = 2 * sizeof(LinkEnd);

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);
static_assert(sizeof(Pipe) == 640 && sizeof(Header) == 1792 && sizeof(LinkEnd) == 270336);

}  // namespace rs::shm
