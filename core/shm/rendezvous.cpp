#include "core/shm/rendezvous.hpp"

#include "core/base/tuning.hpp"
#include "core/guest/filter.hpp"
#include "core/guest/fork.hpp"
#include "core/shm/wire.hpp"

namespace rs::shm {
namespace {

constinit guest::PerProcess<unsigned> listeners;

base::LocalName name_for(const Endpoints& endpoints) {
    return rendezvous_name(endpoints.client(), endpoints.dialled);
}

int open_rendezvous_socket(guest::Fd& fd) {
    return fd.open([] { return base::open_local_socket(SOCK_SEQPACKET); });
}

}  // namespace

// Not by dialling, which the peer would take for the real thing.
bool peer_is_searching(const Endpoints& endpoints) {
    if (!guest::lanes_are_survivable()) return false;
    const guest::DescriptorCreation creation;
    const int fd = static_cast<int>(base::open_local_socket(SOCK_SEQPACKET));
    if (fd < 0) return false;
    const bool taken = name_for(endpoints).bind(fd) == -EADDRINUSE;
    sys::call(SYS_close, fd);
    return taken;
}

int Rendezvous::meet(guest::Fd& connection, Claims& claims) {
    if (listener_) return -EAGAIN;
    const bool may_listen = place_ == Place::here || !endpoints_.is_client;
    const bool has_room = listeners.get() < tuning::most_listeners;
    if (may_listen && has_room) {
        const int result = listen();
        if (result != -EADDRINUSE) return result == 0 ? -EAGAIN : result;
    }
    if (place_ == Place::directory && !endpoints_.is_client) return -EBUSY;
    const int result = dial(connection, claims);
    if (result != -ENOENT && result != -ECONNREFUSED) return result;
    // The peer has yet to come, or is between bind and listen.
    return may_listen && !has_room ? -EBUSY : -EAGAIN;
}

int Rendezvous::listen() {
    guest::Fd fd;
    int result = open_rendezvous_socket(fd);
    if (result < 0) return result;
    result = place_ == Place::here ? name_for(endpoints_).bind(fd.get())
                                   : entry_.create(fd.get(), endpoints_.client());
    if (result == 0) result = sys::call_int(SYS_listen, fd.get(), 8);
    if (result < 0) return result;
    listener_ = std::move(fd);
    ++listeners.get();
    return 0;
}

int Rendezvous::dial(guest::Fd& connection, Claims& claims) {
    guest::Fd fd;
    int result = open_rendezvous_socket(fd);
    if (result == 0 && place_ == Place::here) {
        // First, so that the hello follows the connection at once.
        result = claims.create(fd.get());
        if (result == 0) result = claims.add(endpoints_.fd);
        if (result == 0) result = name_for(endpoints_).connect(fd.get());
    } else if (result == 0) {
        result = dial_entry(fd.get(), endpoints_.client());
    }
    if (result == 0) connection = std::move(fd);
    return result;
}

void Rendezvous::move_here() {
    stop_listening();
    place_ = Place::here;
}

void Rendezvous::stop_listening() {
    entry_.remove();
    if (listener_) --listeners.get();
    listener_.reset();
}

}  // namespace rs::shm
