// The status board: a memfd in which a process keeps one record for each published socket.
// rsocket-stat finds it in /proc/PID/fd and reads it without the process's help.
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
inline constexpr std::uint32_t board_version = 1;

// Two cache lines, since CPUs fetch them in pairs.
inline constexpr std::size_t board_slot_size = 128;

// Slot 0. Every later slot is a BoardRecord.
struct alignas(board_slot_size) BoardHeader {
    std::uint64_t magic = board_magic;
    std::uint32_t version = board_version;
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
    std::atomic<Path> lane{Path::kernel};  // an earlier one: see latest_lane()
};

// The lane that a socket's lane bytes are counted under, even once it has returned to the kernel.
inline Path latest_lane(const Figures& figures, Path earlier) {
    for (const Path path : {figures.send_path.load(), figures.receive_path.load()}) {
        if (path != Path::kernel) return path;
    }
    return earlier;
}

// A change here needs a new board_version.
static_assert(sizeof(BoardHeader) == board_slot_size && sizeof(BoardRecord) == board_slot_size);
static_assert(offsetof(BoardRecord, figures) == 8 && offsetof(BoardRecord, local) == 40);
static_assert(offsetof(BoardRecord, lane) == 80 && offsetof(Figures, reason) == 26);

}  // namespace rs::status
