#include <nlohmann/json.hpp>

#include "tools/common/system.hpp"
#include "tools/stat/formats.hpp"

namespace rs::tools {
namespace {

using Json = nlohmann::ordered_json;

Json text_or_null(const std::string& text) {
    return text.empty() ? Json() : Json(text);
}

Json json_of(const Bytes& bytes) {
    return {{"sent", bytes.sent}, {"received", bytes.received}};
}

Json json_of(const Row& row) {
    Json socket{
        {"pid", row.pid},
        {"program", as_utf8(row.program)},
        {"fd", row.fd},
        {"inode", row.inode},
        {"protocol", row.protocol},
        {"local", text_or_null(row.local)},
        {"peer", text_or_null(row.peer)},
        {"send_path", status::name_of(row.send_path)},
        {"receive_path", status::name_of(row.receive_path)},
        {"reason", text_or_null(row.reason.name)},
        {"explanation", text_or_null(row.reason.text)},
        {"peer_reason", text_or_null(row.peer_reason)},
        {"dropped", row.dropped},
    };
    socket["bytes"]["kernel"] = row.kernel_bytes ? json_of(*row.kernel_bytes) : Json();
    if (row.lane != status::Path::kernel) {
        socket["bytes"][status::name_of(row.lane)] = json_of(row.lane_bytes);
    }
    if (row.rates) {
        socket["bytes_per_second"] = {
            {"lane", row.rates->lane},
            {"kernel", row.rates->kernel ? Json(*row.rates->kernel) : Json()},
        };
    }
    return socket;
}

Json json_of(const ProcessRow& row) {
    Json process{
        {"pid", row.pid},
        {"program", as_utf8(row.program)},
        {"version", text_or_null(as_utf8(row.release))},
        {"switched_off", row.switched_off},
        {"totals", nullptr},
    };
    if (!row.totals) return process;
    process["totals"] = {
        {"bytes", row.bytes()},
        {"resent_bytes", row.totals->resent},
        {"promotions", row.totals->promotions},
        {"pauses", row.totals->pauses},
        {"returns", row.returns()},
        {"lane_failures", row.lane_failures()},
    };
    return process;
}

}  // namespace

std::string as_json(const Snapshot& snapshot) {
    Json sockets = Json::array();
    for (const Row& row : snapshot.rows) sockets.push_back(json_of(row));
    Json processes = Json::array();
    for (const ProcessRow& row : snapshot.processes) processes.push_back(json_of(row));
    return Json{{"sockets", std::move(sockets)}, {"processes", std::move(processes)}}.dump() + "\n";
}

}  // namespace rs::tools
