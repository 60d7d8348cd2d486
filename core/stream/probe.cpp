#include "core/stream/probe.hpp"

#include <netinet/in.h>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"
#include "core/base/tuning.hpp"

namespace rs::stream {
namespace {

struct Setting {
    int level;
    int name;
    int value;
};

// The first two keep an outage from ending the connection. The last makes the timer fire.
constexpr Setting settings[] = {{IPPROTO_TCP, TCP_KEEPCNT, 127},
                                {IPPROTO_TCP, TCP_USER_TIMEOUT, 0},
                                {SOL_SOCKET, SO_KEEPALIVE, 1},
                                {IPPROTO_TCP, TCP_KEEPIDLE, 1}};

}  // namespace

bool Probe::program_keeps_alive(int fd) const {
    int is_on = 0;
    if (!programs_) sys::get_option(fd, SOL_SOCKET, SO_KEEPALIVE, is_on);
    return is_on != 0;
}

std::optional<base::Duration> Probe::step(int fd) {
    if (count_ == 0 || programs_) {
        end(fd);
        if (count_ == tuning::most_probes) return {};
        return tuning::first_probe_delay * (1 << count_++);
    }
    programs_.emplace();
    for (int* saved = programs_->data(); const auto& [level, name, value] : settings) {
        sys::get_option(fd, level, name, *saved++);
        sys::set_option(fd, level, name, value);
    }
    return tuning::tick;
}

void Probe::end(int fd) {
    if (!programs_) return;
    for (std::size_t index = std::size(settings); index-- != 0;) {
        const auto& [level, name, value] = settings[index];
        // The program may have set it meanwhile.
        if (int found = 0; sys::get_option(fd, level, name, found) == 0 && found == value)
            sys::set_option(fd, level, name, programs_->at(index));
    }
    programs_.reset();
}

}  // namespace rs::stream
