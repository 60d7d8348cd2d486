#pragma once

#include <string>
#include <vector>

#include "tools/stat/rows.hpp"

namespace rs::tools {

std::string as_table(const std::vector<Row>& rows, bool with_rates);
// One line.
std::string as_json(const Snapshot& snapshot);
std::string as_prometheus(const Snapshot& snapshot);

}  // namespace rs::tools
