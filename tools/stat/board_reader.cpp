#include "tools/stat/board_reader.hpp"

#include <fcntl.h>

#include <cstring>
#include <span>
#include <vector>

#include "core/base/clock.hpp"
#include "tools/common/system.hpp"

namespace rs::tools {
namespace {

// A sparse file can claim any size.
constexpr off_t largest_board = off_t{status::board_slot_size} << 22;
constexpr base::Duration patience = std::chrono::milliseconds(200);

bool is_path(status::Path path) {
    return static_cast<unsigned>(path) < std::size(status::path_names);
}

std::optional<Published> decode(const status::BoardRecord& record) {
    const status::Figures& figures = record.figures;
    if (!is_path(figures.send_path) || !is_path(figures.receive_path) || !is_path(record.lane)) {
        return std::nullopt;
    }
    return Published{figures.send_path,
                     figures.receive_path,
                     record.lane,
                     figures.reason,
                     record.is_native,
                     figures.lane_sent.get(),
                     figures.lane_received.get(),
                     figures.dropped.get(),
                     record.local,
                     record.peer};
}

void read_records(int file, const std::map<std::uint64_t, int>& sockets, Board& board) {
    std::vector<status::BoardRecord> records(512);
    for (off_t offset = sizeof(status::BoardHeader); offset < largest_board;) {
        const ssize_t bytes =
            pread(file, records.data(), records.size() * status::board_slot_size, offset);
        if (bytes <= 0) break;
        for (const auto& record : std::span(records).first(bytes / status::board_slot_size)) {
            const std::optional<Published> values =
                record.inode != 0 ? decode(record) : std::nullopt;
            if (!values) continue;
            record.add_share_to(board.totals);
            if (sockets.contains(record.inode)) board.records.emplace(record.inode, *values);
        }
        offset += bytes;
    }
}

}  // namespace

std::optional<Board> read_board(const std::string& path,
                                const std::map<std::uint64_t, int>& sockets) {
    Board board;
    const Descriptor file = open_regular(path);
    // Only a memory file has seals, and reading one cannot hang.
    if (!file || fcntl(file.get(), F_GET_SEALS) < 0) return board;
    // A share that moved meanwhile may have been seen twice or never, and a total that falls looks
    // like a restart to Prometheus.
    for (const base::Time deadline = base::now() + patience;;) {
        status::BoardHeader header;
        if (pread(file.get(), &header, sizeof header, 0) <= 0 || header.magic == 0) return board;
        if (header.magic != status::board_magic || header.version != status::board_version)
            return std::nullopt;
        board = {
            {header.release, strnlen(header.release, sizeof header.release)}, header.totals, {}};
        read_records(file.get(), sockets, board);
        std::uint32_t moves = 0;
        const ssize_t bytes =
            pread(file.get(), &moves, sizeof moves, offsetof(status::BoardHeader, moves));
        if (bytes <= 0 || (moves == header.moves && moves % 2 == 0) || base::now() >= deadline)
            return board;
    }
}

}  // namespace rs::tools
