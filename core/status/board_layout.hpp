// The status board: a memfd in which a process keeps its totals, and one record for each
// published socket. rsocket-stat finds it in /proc/PID/fd and reads it without the process's help.
#pragma once

#include <netinet/in.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/status/figures.hpp"

namespace rs::status {

inline constexpr char board_name[] = "rspreload-board";
inline constexpr std::uint64_t board_magic = 0x6472616f62737221;
inline constexpr std::uint32_t board_version = 2;

// Two cache lines, since CPUs fetch them in pairs.
inline constexpr std::size_t board_slot_size = 128;

// Since the process began, or was forked. Each only grows, once the records' shares are added.
struct ProcessTotals {
    std::uint64_t bytes[8]{};  // by Path, in both directions
    std::uint64_t resent = 0;  // bytes that count under a lane, and again under the kernel
    std::uint64_t pauses = 0;
    std::uint64_t promotions = 0;
    std::uint64_t returns[peers_bit]{};  // by Reason
};

// The first slots. Every later one is a BoardRecord.
struct alignas(board_slot_size) BoardHeader {
    std::uint64_t magic = board_magic;
    std::uint32_t version = board_version;
    // Odd while a share moves between a record and the totals.
    std::atomic<std::uint32_t> moves{0};
    char release[32]{};
    ProcessTotals totals;
};

struct BoardAddress {
    in6_addr host{};  // IPv4 is v4-mapped
    std::uint16_t port = 0;
    std::uint16_t known = 0;
};

struct alignas(board_slot_size) BoardRecord {
    std::atomic<std::uint64_t> inode{0};  // the socket's; 0 in a free slot, and written last
    Figures figures;
    // Only for a socket whose kernel socket does not know them.
    BoardAddress local;
    BoardAddress peer;
    // The latest, which its lane bytes count under even once it has returned to the kernel.
    std::atomic<Path> lane{Path::kernel};
    bool is_native = false;
    // What the totals already have of it.
    std::uint64_t counted_bytes = 0;
    std::uint32_t counted_pauses = 0;

    void add_share_to(ProcessTotals& totals) const {
        totals.bytes[static_cast<unsigned>(lane.load())] += figures.lane_bytes() - counted_bytes;
        totals.pauses += figures.pauses - counted_pauses;
    }
};

// A change here needs a new board_version.
static_assert(sizeof(BoardHeader) == 10 * board_slot_size &&
              sizeof(BoardRecord) == board_slot_size);
static_assert(offsetof(BoardRecord, figures) == 8 && offsetof(BoardRecord, local) == 40);
static_assert(offsetof(BoardRecord, lane) == 80 && offsetof(Figures, reason) == 26);

}  // namespace rs::status
