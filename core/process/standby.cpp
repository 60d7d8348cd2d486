#include "core/process/standby.hpp"

#include "core/os/service.hpp"
#include "core/process/sockets.hpp"
#include "core/process/table.hpp"

namespace rs::process {
namespace {

class Standby final : public os::RefCounted, public os::Resident {
public:
    void start() {
        os::enrol(*this);
        never_due_.post_at(os::never);
    }
    void settle(Occasion /*occasion*/) override { never_due_.cancel(); }

private:
    os::Task never_due_{*this, [] {}};
};

constinit os::PerProcess<Standby> standby;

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
