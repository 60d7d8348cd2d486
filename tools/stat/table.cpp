#include <algorithm>

#include "tools/common/system.hpp"
#include "tools/stat/formats.hpp"

namespace rs::tools {
namespace {

using Cells = std::vector<std::string>;

std::size_t width_of(const std::string& text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string total(const std::optional<Bytes>& bytes) {
    return bytes ? byte_count(static_cast<double>(bytes->sent + bytes->received)) : "-";
}

Cells cells_of(const Row& row, bool with_rates) {
    Cells cells{std::to_string(row.pid),
                printable(row.program),
                std::to_string(row.fd),
                row.protocol,
                row.local.empty() ? "*" : row.local,
                row.peer.empty() ? "*" : row.peer,
                row.path(),
                total(row.lane_bytes),
                total(row.kernel_bytes)};
    if (with_rates) {
        cells.push_back(row.rates ? byte_count(row.rates->lane) : "-");
        cells.push_back(row.rates && row.rates->kernel ? byte_count(*row.rates->kernel) : "-");
    }
    const std::string name = row.reason.name;
    cells.push_back(name.empty() ? "" : name + ": " + row.reason.text);
    return cells;
}

}  // namespace

std::string as_table(const std::vector<Row>& rows, bool with_rates) {
    std::vector<Cells> lines{
        {"PID", "PROGRAM", "FD", "PROTO", "LOCAL", "PEER", "PATH", "LANE", "KERNEL"}};
    if (with_rates) lines[0].insert(lines[0].end(), {"LANE/s", "KERNEL/s"});
    lines[0].emplace_back("REASON");
    for (const Row& row : rows) lines.push_back(cells_of(row, with_rates));

    std::vector<std::size_t> widths(lines[0].size());
    for (const Cells& cells : lines) {
        for (std::size_t i = 0; i < cells.size(); ++i) {
            widths[i] = std::max(widths[i], width_of(cells[i]));
        }
    }
    constexpr std::size_t first_count = 7;
    std::string text;
    for (const Cells& cells : lines) {
        for (std::size_t i = 0; i + 1 < cells.size(); ++i) {
            const std::string padding(widths[i] - width_of(cells[i]), ' ');
            text += (i < first_count ? cells[i] + padding : padding + cells[i]) + "  ";
        }
        text += cells.back();
        text.erase(text.find_last_not_of(' ') + 1);
        text += '\n';
    }
    return text;
}

}  // namespace rs::tools
