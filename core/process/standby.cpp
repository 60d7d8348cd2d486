#include "core/process/standby.hpp"

#include "core/guest/resident.hpp"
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

}  // namespace

void keep_service_on_standby() {
    bool has_listener = false;
    for_each_description([&](int fd, const Description& description) {
        int listens = 0;
        if (description.kind() == Description::Kind::socket && !has_listener) {
            has_listener =
                sys::get_option(fd, SOL_SOCKET, SO_ACCEPTCONN, listens) == 0 && listens != 0;
        }
    });
    if (has_listener && !lanes_forbidden()) standby->start();
}

}  // namespace rs::process
