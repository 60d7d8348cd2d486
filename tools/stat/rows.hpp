// One row for each socket of each preloaded process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/status/reason.hpp"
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
    status::ReasonWords reason{"", ""};        // empty on a lane
    status::Path lane = status::Path::kernel;  // which one carried lane_bytes
    Bytes lane_bytes;
    std::optional<Bytes> kernel_bytes;
    std::uint64_t dropped = 0;
    std::optional<Rates> rates;

    // "shm", or "shm/kernel" while the sending and receiving directions differ.
    [[nodiscard]] std::string path() const;
};

struct Snapshot {
    std::vector<Row> rows;
    std::vector<std::string> problems;  // with processes that were asked for by pid
};

// Every process that we may see, if `pids` is empty.
Snapshot take_snapshot(const std::vector<int>& pids);

void add_rates(std::vector<Row>& rows, const std::vector<Row>& earlier, double seconds);

}  // namespace rs::tools
