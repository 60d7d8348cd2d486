#pragma once

namespace rs::process {

// The program is about to forbid itself new threads. If it is a server,
// starts the service thread now, and keeps it until the next vacate().
void keep_service_on_standby();

}  // namespace rs::process
