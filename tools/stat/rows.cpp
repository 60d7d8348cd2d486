#include "tools/stat/rows.hpp"

#include <algorithm>
#include <set>

#include "tools/common/system.hpp"
#include "tools/stat/board_reader.hpp"
#include "tools/stat/network.hpp"
#include "tools/stat/process.hpp"

namespace rs::tools {
namespace {

// Reasons that only an outside view can give.
constexpr status::ReasonWords unseen{
    "unseen", "it is busy, yet the library reports nothing: it may have been inherited"};
constexpr status::ReasonWords other_release{
    "other_release", "the process runs a release of the library that this tool cannot read"};

// Well past the point at which the library puts a socket on the board.
constexpr std::uint64_t busy_bytes = 16 << 20;

status::ReasonWords words_of(status::Reason reason) {
    return {status::name_of(reason), status::text_of(reason)};
}

// A quiet socket may cost its program no system call, so it is not on the board.
status::ReasonWords infer_reason(const KernelSocket& socket, const Process& process,
                                 const config::Settings& settings) {
    const config::Policy* policy = settings.policy_for(socket.domain, socket.type, 0);
    if (policy != nullptr && policy->undecided != 0 && !socket.peer.empty())
        policy = settings.policy_between(socket.domain, socket.type, socket.ends);
    if (policy == nullptr) return words_of(status::Reason::no_rule);
    if (policy->excludes()) return words_of(status::Reason::excluded);
    // It knows of other libraries, and of variables that it has since overwritten.
    if (process.refusal != status::Reason::none) return words_of(process.refusal);
    if (socket.listening) return words_of(status::Reason::listening);
    if (process.switched_off) return words_of(status::Reason::switched_off);
    const bool busy = socket.bytes && socket.bytes->sent + socket.bytes->received > busy_bytes;
    if (busy && policy->promote_after.value_or(0) == 0) return unseen;
    return words_of(status::Reason::below_threshold);
}

void fill_from_kernel(Row& row, const KernelSocket& socket) {
    row.protocol = socket.type == SOCK_STREAM ? "tcp" : "udp";
    row.local = socket.local;
    row.peer = socket.peer;
    row.kernel_bytes = socket.bytes;
}

void fill_from_board(Row& row, const Published& record, const Process& process) {
    row.is_native = record.is_native;
    row.send_path = record.send_path;
    row.receive_path = record.receive_path;
    row.lane = record.lane;
    row.lane_bytes = {record.lane_sent, record.lane_received};
    row.dropped = record.dropped;
    if (record.local.known != 0) row.local = address_text(record.local.host, record.local.port);
    if (record.peer.known != 0) row.peer = address_text(record.peer.host, record.peer.port);
    // An idle socket has not noticed yet.
    const bool is_stale = record.reason == status::Reason::switched_off && !process.switched_off;
    const status::Reason reason = is_stale ? status::Reason::below_threshold : record.reason;
    if (const status::Reason peers = peers_reason(reason); peers != status::Reason::none)
        row.peer_reason = name_of(peers);
    if (!is_known(reason)) {
        row.reason = other_release;
    } else if (reason != status::Reason::none) {
        row.reason = words_of(reason);
    }
}

class Collector {
public:
    void add(const Process& process) {
        const std::optional<Board> board =
            process.board.empty() ? Board() : read_board(process.board, process.sockets);
        const bool tells_release = board && !board->release.empty();
        processes_.push_back({process.pid, process.program,
                              tells_release ? board->release : release_of(process.library),
                              process.switched_off,
                              board ? std::optional(board->totals) : std::nullopt});
        if (process.sockets.empty()) return;
        const Network& network = network_of(process);
        const config::Settings settings = settings_of(process);
        const std::size_t first = rows_.size();
        for (const auto& [inode, fd] : process.sockets) {
            const auto socket = network.find(inode);
            const bool published = board && board->records.contains(inode);
            if (socket == network.end() && !published) continue;
            Row& row = rows_.emplace_back();
            row.pid = process.pid;
            row.program = process.program;
            row.fd = fd;
            row.inode = inode;
            if (socket != network.end()) fill_from_kernel(row, socket->second);
            if (published) {
                fill_from_board(row, board->records.at(inode), process);
                published_.emplace(inode, process.pid);
            } else {
                row.reason =
                    board ? infer_reason(socket->second, process, settings) : other_release;
            }
        }
        std::sort(rows_.begin() + static_cast<long>(first), rows_.end(),
                  [](const Row& a, const Row& b) { return a.fd < b.fd; });
    }

    // Leaves out the idle copy that a fork relative holds of a socket that another one reports on.
    void finish(Snapshot& snapshot) {
        std::erase_if(rows_, [this](const Row& row) {
            const auto reporter = published_.lower_bound({row.inode, 0});
            return reporter != published_.end() && reporter->first == row.inode &&
                   !published_.contains({row.inode, row.pid});
        });
        snapshot.rows = std::move(rows_);
        snapshot.processes = std::move(processes_);
    }

private:
    const Network& network_of(const Process& process) {
        const std::string link = process.directory + "/ns/net";
        const std::string name = read_link(link);
        Network& network = networks_[name];
        if (!complete_.contains(name)) {
            network = read_network(process.directory);
            // A process that ends meanwhile gives only a part, which must not serve for others.
            if (!name.empty() && read_link(link) == name) complete_.insert(name);
        }
        return network;
    }

    std::vector<Row> rows_;
    std::vector<ProcessRow> processes_;
    std::map<std::string, Network> networks_;
    std::set<std::string> complete_;
    std::set<std::pair<std::uint64_t, int>> published_;  // inode and pid
};

double rate(const Bytes& now, const Bytes& before, double seconds) {
    const auto total = [](const Bytes& bytes) {
        return static_cast<double>(bytes.sent + bytes.received);
    };
    return std::max(0.0, total(now) - total(before)) / seconds;
}

}  // namespace

std::string Row::path() const {
    const std::string sending = status::name_of(send_path);
    return send_path == receive_path ? sending : sending + "/" + status::name_of(receive_path);
}

ProcessRow::Counts ProcessRow::bytes() const {
    Counts counts;
    for (std::size_t path = 0; totals && path < std::size(status::path_names); ++path) {
        if (totals->bytes[path] != 0) counts[status::path_names[path]] = totals->bytes[path];
    }
    return counts;
}

ProcessRow::Counts ProcessRow::returns() const {
    Counts counts;
    for (std::size_t code = 0; totals && code < std::size(totals->returns); ++code) {
        const auto reason = static_cast<status::Reason>(code);
        if (totals->returns[code] == 0) continue;
        counts[is_known(reason) ? name_of(reason) : other_release.name] += totals->returns[code];
    }
    return counts;
}

std::uint64_t ProcessRow::lane_failures() const {
    Counts counts = returns();
    return counts[name_of(status::Reason::lane_failed)] +
           counts[name_of(status::Reason::peer_misbehaved)];
}

Snapshot take_snapshot(const std::vector<int>& pids) {
    Snapshot snapshot;
    Collector collector;
    for (const int pid : pids.empty() ? all_pids() : pids) {
        std::string why_not;
        if (const auto process = find_process(pid, why_not)) {
            collector.add(*process);
        } else if (!pids.empty()) {
            snapshot.problems.push_back("process " + std::to_string(pid) + ": " + why_not);
        }
    }
    collector.finish(snapshot);
    return snapshot;
}

void add_rates(std::vector<Row>& rows, const std::vector<Row>& earlier, double seconds) {
    std::map<std::pair<int, std::uint64_t>, const Row*> index;
    for (const Row& row : earlier) index[{row.pid, row.inode}] = &row;
    const Row unborn;
    for (Row& row : rows) {
        const auto found = index.find({row.pid, row.inode});
        const Row& before = found == index.end() ? unborn : *found->second;
        Rates rates{rate(row.lane_bytes, before.lane_bytes, seconds), std::nullopt};
        if (row.kernel_bytes) {
            rates.kernel = rate(*row.kernel_bytes, before.kernel_bytes.value_or(Bytes{}), seconds);
        }
        row.rates = rates;
    }
}

}  // namespace rs::tools
