#include "tools/stat/board_reader.hpp"

#include <fcntl.h>

#include <vector>

#include "tools/common/system.hpp"

namespace rs::tools {
namespace {

// A sparse file can claim any size.
constexpr off_t largest_board = off_t{status::board_slot_size} << 22;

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
                     status::latest_lane(figures, record.lane),
                     static_cast<unsigned>(figures.reason.load()),
                     figures.lane_sent.get(),
                     figures.lane_received.get(),
                     figures.dropped.get(),
                     record.local,
                     record.peer};
}

}  // namespace

std::optional<Board> read_board(const std::string& path,
                                const std::map<std::uint64_t, int>& sockets) {
    Board board;
    const Descriptor file = open_regular(path);
    // Only a memory file has seals, and reading one cannot hang.
    if (!file || fcntl(file.get(), F_GET_SEALS) < 0) return board;
    status::BoardHeader header{0, 0};
    const bool being_made = pread(file.get(), &header, sizeof header, 0) <= 0 || header.magic == 0;
    if (being_made) return board;
    if (header.magic != status::board_magic || header.version != status::board_version)
        return std::nullopt;

    std::vector<status::BoardRecord> records(512);
    for (off_t offset = status::board_slot_size; offset < largest_board;) {
        const ssize_t bytes =
            pread(file.get(), records.data(), records.size() * status::board_slot_size, offset);
        if (bytes <= 0) break;
        for (std::size_t i = 0; i < bytes / status::board_slot_size; ++i) {
            if (!sockets.contains(records[i].inode)) continue;
            if (const auto values = decode(records[i])) board.emplace(records[i].inode, *values);
        }
        offset += bytes;
    }
    return board;
}

}  // namespace rs::tools
