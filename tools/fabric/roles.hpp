// The two ends of a check. Each prints the report, and returns the exit status.
#pragma once

#include "tools/fabric/options.hpp"

namespace rs::fabric {

int run_client(const Options& options);
// For one client. Throws a Failure if that gives no report.
int run_server(const Options& options);

}  // namespace rs::fabric
