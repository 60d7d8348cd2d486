#include <map>

#include "tools/common/system.hpp"
#include "tools/stat/formats.hpp"

namespace rs::tools {
namespace {

std::string label(const char* name, const std::string& value) {
    std::string text = std::string(name) + "=\"";
    for (const char c : printable(value)) {
        if (c == '\\' || c == '"') text += '\\';
        text += c;
    }
    return text + '"';
}

std::string process_labels(const auto& row) {
    return label("pid", std::to_string(row.pid)) + "," + label("program", row.program);
}

std::string socket_labels(const Row& row) {
    return process_labels(row) + "," + label("fd", std::to_string(row.fd)) + "," +
           label("protocol", row.protocol) + "," + label("local", row.local) + "," +
           label("peer", row.peer);
}

class Metric {
public:
    Metric(const std::string& name, const char* type, const char* help)
        : name_(name),
          text_("# HELP " + name + " " + help + "\n# TYPE " + name + " " + type + "\n") {}

    void add(const std::string& labels, std::uint64_t value) {
        text_ += name_ + "{" + labels + "} " + std::to_string(value) + "\n";
    }
    [[nodiscard]] const std::string& text() const { return text_; }

private:
    std::string name_;
    std::string text_;
};

void add_bytes(Metric& metric, const Row& row, status::Path path, const Bytes& bytes) {
    const std::string labels =
        socket_labels(row) + "," + label("path", status::name_of(path)) + ",";
    metric.add(labels + label("direction", "sent"), bytes.sent);
    metric.add(labels + label("direction", "received"), bytes.received);
}

std::string process_metrics(const std::vector<ProcessRow>& rows) {
    Metric info("rspreload_info", "gauge", "A preloaded process, and its library's version.");
    Metric off("rspreload_switched_off", "gauge", "Whether its lanes are switched off.");
    Metric bytes("rspreload_bytes_total", "counter", "Bytes sent and received, by path.");
    Metric resent("rspreload_resent_bytes_total", "counter",
                  "Bytes written to a lane and then sent by the kernel, which count under both.");
    Metric promotions("rspreload_promotions_total", "counter", "Moves of a socket to a lane.");
    Metric pauses("rspreload_pauses_total", "counter", "Backlogs that went to the kernel.");
    Metric returns("rspreload_returns_total", "counter", "Lanes that ended, by reason.");
    Metric failures("rspreload_lane_failures_total", "counter", "Lanes that broke.");
    for (const ProcessRow& row : rows) {
        const std::string labels = process_labels(row);
        info.add(labels + "," + label("version", row.release), 1);
        off.add(labels, row.switched_off ? 1 : 0);
        if (!row.totals) continue;
        for (const auto& [path, count] : row.bytes())
            bytes.add(labels + "," + label("path", path), count);
        resent.add(labels, row.totals->resent);
        promotions.add(labels, row.totals->promotions);
        pauses.add(labels, row.totals->pauses);
        for (const auto& [reason, count] : row.returns())
            returns.add(labels + "," + label("reason", reason), count);
        failures.add(labels, row.lane_failures());
    }
    return info.text() + off.text() + bytes.text() + resent.text() + promotions.text() +
           pauses.text() + returns.text() + failures.text();
}

}  // namespace

std::string as_prometheus(const Snapshot& snapshot) {
    Metric sockets("rspreload_sockets", "gauge", "Open sockets, by path and reason.");
    Metric bytes("rspreload_socket_bytes_total", "counter", "Bytes that a socket has carried.");
    Metric dropped("rspreload_socket_dropped_total", "counter", "Malformed datagrams dropped.");
    std::map<std::string, std::uint64_t> counts;
    for (const Row& row : snapshot.rows) {
        const bool has_peers = *row.peer_reason != 0;
        ++counts[process_labels(row) + "," + label("path", row.path()) + "," +
                 label("reason", row.reason.name) +
                 (has_peers ? "," + label("peer_reason", row.peer_reason) : "")];
        if (row.kernel_bytes) add_bytes(bytes, row, status::Path::kernel, *row.kernel_bytes);
        if (row.lane != status::Path::kernel) add_bytes(bytes, row, row.lane, row.lane_bytes);
        if (row.dropped != 0) dropped.add(socket_labels(row), row.dropped);
    }
    for (const auto& [labels, count] : counts) sockets.add(labels, count);
    return sockets.text() + bytes.text() + dropped.text() + process_metrics(snapshot.processes);
}

}  // namespace rs::tools
