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

std::string process_labels(const Row& row) {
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

}  // namespace

std::string as_prometheus(const std::vector<Row>& rows) {
    Metric sockets("rspreload_sockets", "gauge", "Open sockets, by path and reason.");
    Metric bytes("rspreload_socket_bytes_total", "counter", "Bytes that a socket has carried.");
    Metric dropped("rspreload_socket_dropped_total", "counter", "Malformed datagrams dropped.");
    std::map<std::string, std::uint64_t> counts;
    for (const Row& row : rows) {
        ++counts[process_labels(row) + "," + label("path", row.path()) + "," +
                 label("reason", row.reason.name)];
        if (row.kernel_bytes) add_bytes(bytes, row, status::Path::kernel, *row.kernel_bytes);
        if (row.lane != status::Path::kernel) add_bytes(bytes, row, row.lane, row.lane_bytes);
        if (row.dropped != 0) dropped.add(socket_labels(row), row.dropped);
    }
    for (const auto& [labels, count] : counts) sockets.add(labels, count);
    return sockets.text() + bytes.text() + dropped.text();
}

}  // namespace rs::tools
