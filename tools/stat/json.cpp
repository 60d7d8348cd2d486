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

}  // namespace

std::string as_json(const std::vector<Row>& rows) {
    Json sockets = Json::array();
    for (const Row& row : rows) sockets.push_back(json_of(row));
    return Json{{"sockets", std::move(sockets)}}.dump() + "\n";
}

}  // namespace rs::tools
