// One row for each socket of each preloaded process.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/status/board_layout.hpp"
#include "tools/common/tcp_bytes.hpp"

namespace rs::tools {

struct Rates {  // bytes a second, both directions together
    double lane = 0;
    std::optional<double> kernel;
};

struct Row {
    int pid = 0;
    std::string program;  // any bytes
    int fd = 0;
    std::uint64_t inode = 0;
    const char* protocol = "tcp";
    std::string local;  // either may be empty
    std::string peer;
    status::Path send_path = status::Path::kernel;
    status::Path receive_path = status::Path::kernel;
    status::ReasonWords reason{"", ""};  // empty on a lane
    const char* peer_reason = "";        // with peer_declined
    bool is_native = false;
    status::Path lane = status::Path::kernel;  // which one carried lane_bytes
    Bytes lane_bytes;
    std::optional<Bytes> kernel_bytes;
    std::uint64_t dropped = 0;
    std::optional<Rates> rates;

    // "shm", or "shm/kernel" while the sending and receiving directions differ.
    [[nodiscard]] std::string path() const;
};

struct ProcessRow {
    int pid = 0;
    std::string program;  // any bytes
    std::string release;  // likewise; empty if unknown
    bool switched_off = false;
    std::optional<status::ProcessTotals> totals;  // unless it runs another release

    // The paths that have carried bytes, and the reasons that have ended a lane, with their counts.
    using Counts = std::map<std::string, std::uint64_t>;
    [[nodiscard]] Counts bytes() const;
    [[nodiscard]] Counts returns() const;
    [[nodiscard]] std::uint64_t lane_failures() const;
};

struct Snapshot {
    std::vector<Row> rows;
    std::vector<ProcessRow> processes;
    std::vector<std::string> problems;  // with processes that were asked for by pid
};

// Every process that we may see, if `pids` is empty.
Snapshot take_snapshot(const std::vector<int>& pids);

void add_rates(std::vector<Row>& rows, const std::vector<Row>& earlier, double seconds);

}  // namespace rs::tools
