#pragma once

#include <string>
#include <vector>

#include "tools/stat/rows.hpp"

namespace rs::tools {

std::string as_table(const std::vector<Row>& rows, bool with_rates);
// One line.
std::string as_json(const std::vector<Row>& rows);
std::string as_prometheus(const std::vector<Row>& rows);

}  // namespace rs::tools
