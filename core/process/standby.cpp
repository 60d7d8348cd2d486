#include "core/process/standby.hpp"

#include <netinet/in.h>
#include <sys/select.h>

#include "core/guest/resident.hpp"
#include "core/guest/small_file.hpp"
#include "core/process/sockets.hpp"
#include "core/process/table.hpp"
#include "core/reactor/service.hpp"

namespace rs::process {
namespace {

class Standby final : public base::RefCounted, public guest::Resident {
public:
    void start() {
        guest::enrol(*this);
        never_due_.post_at(base::never);
    }
    void settle(Occasion /*occasion*/) override { never_due_.cancel(); }

private:
    reactor::Task never_due_{*this, [] {}};
};

constinit guest::PerProcess<Standby> standby;

// Not only in the table: a server that reloads gets its listeners from the process before it.
bool has_listener() {
    const int counted = guest::end_of_programs_descriptors(0);
    const int end = counted >= 0 ? counted : std::max(FD_SETSIZE, descriptions.end());
    for (int fd = 0; fd < end; ++fd) {
        int listens = 0;
        int protocol = 0;
        sys::get_option(fd, SOL_SOCKET, SO_ACCEPTCONN, listens);
        if (listens != 0) sys::get_option(fd, SOL_SOCKET, SO_PROTOCOL, protocol);
        if (protocol == IPPROTO_TCP) return true;
    }
    return false;
}

}  // namespace

void keep_service_on_standby() {
    if (!lanes_forbidden() && has_listener()) standby->start();
}

}  // namespace rs::process
