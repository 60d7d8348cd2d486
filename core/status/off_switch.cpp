#include "core/status/off_switch.hpp"

#include <atomic>

#include "core/base/sys.hpp"
#include "core/status/log.hpp"

namespace rs::status {
namespace {

constinit std::atomic<bool> switched_off{false};

bool ask_limit() {
    return says_off(sys::limit(guest::mark_resource));
}

}  // namespace

bool read_off_switch() {
    // A thread that stores a stale answer over a fresh one asks again, and mends it.
    for (;;) {
        const bool off = ask_limit();
        if (off == switched_off) return off;
        if (switched_off.exchange(off) != off)
            log_info("lanes are switched %s", off ? "off" : "on");
    }
}

[[gnu::hot]] bool was_switched_off() {
    return switched_off;
}

}  // namespace rs::status
