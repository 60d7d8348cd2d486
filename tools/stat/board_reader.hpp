// Reads another process's status board, which may hold anything.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "core/status/board_layout.hpp"

namespace rs::tools {

// A record's values. The paths are valid; a later release may have more reasons than we know.
struct Published {
    status::Path send_path;
    status::Path receive_path;
    status::Path lane;
    status::Reason reason;
    bool is_native;
    std::uint64_t lane_sent;
    std::uint64_t lane_received;
    std::uint64_t dropped;
    status::BoardAddress local;
    status::BoardAddress peer;
};

struct Board {
    std::string release;           // any bytes; empty if there is no board yet
    status::ProcessTotals totals;  // with its open sockets' shares
    std::map<std::uint64_t, Published> records;
};

// The records for the inodes in `sockets`. Nothing, if this is not a board of our version.
std::optional<Board> read_board(const std::string& path,
                                const std::map<std::uint64_t, int>& sockets);

}  // namespace rs::tools
