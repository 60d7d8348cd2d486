#include "core/shm/pairing.hpp"

#include <cstring>

#include "core/base/random.hpp"
#include "core/guest/fork.hpp"
#include "core/shm/socket_table.hpp"

namespace rs::shm {
namespace {

struct Pairings {
    SocketTable table;
    unsigned count = 0;
};

constinit guest::PerProcess<Pairings> pairings;

base::Address address_in(const Message& greeting) {
    return {reinterpret_cast<const sockaddr*>(&greeting.address),
            std::min<socklen_t>(greeting.address_length, sizeof greeting.address)};
}

bool is_shortage(int error) {
    return error == -EMFILE || error == -ENFILE || error == -ENOMEM || error == -ENOBUFS;
}

}  // namespace

Pairing::Pairing(const Endpoints& endpoints, const Rendezvous& rendezvous)
    : endpoints_(endpoints), rendezvous_(rendezvous) {
    ++pairings->count;
}

Pairing::~Pairing() {
    if (--pairings->count == 0) pairings->table.clear();
}

// Two networks can have the same addresses, and then Linux gives the same timestamps too. So by way
// of the directory, the server sends a random number to its client's address. Only a process in
// the right network can receive it.
int Pairing::describe(Message& greeting) {
    base::Address address = endpoints_.local;
    if (rendezvous_.place() == Place::directory) {
        if (const int result = open_datagram_socket(); result < 0) return result;
        if (endpoints_.is_client) {
            address = base::Address::local_of(datagrams_.get());
        } else {
            greeting.nonce = base::random_number();
            const base::Address target = endpoints_.peer.with_port(clients_datagram_port_);
            sys::call(SYS_sendto, datagrams_.get(), &greeting.nonce, sizeof greeting.nonce,
                      MSG_DONTWAIT, target.get(), target.length());
        }
    }
    greeting.is_client = endpoints_.is_client ? 1 : 0;
    greeting.syn = endpoints_.syn;
    greeting.address_length = address.length();
    std::memcpy(&greeting.address, address.get(), address.length());
    return 0;
}

int Pairing::open_datagram_socket() {
    const base::Address host = endpoints_.local.with_port(0);
    int result = datagrams_.open(
        [&] { return sys::call(SYS_socket, host.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0); });
    if (result == 0) result = sys::call_int(SYS_bind, datagrams_.get(), host.get(), host.length());
    return result == 0 || is_shortage(result) ? result : -ENOTUNIQ;
}

int Pairing::take_datagram(std::uint64_t nonce) const {
    std::uint64_t heard = 0;
    const long length =
        sys::call(SYS_recvfrom, datagrams_.get(), &heard, sizeof heard, MSG_DONTWAIT);
    return length == sizeof heard && heard == nonce ? 0 : -EAGAIN;
}

int Pairing::check(const Message& greeting, Claims& claims) {
    if ((greeting.is_client != 0) == endpoints_.is_client) return -EACCES;
    if (rendezvous_.place() == Place::here) return check_here(greeting, claims);
    if (!endpoints_.syn.known() || !greeting.syn.known() || !endpoints_.syn.may_be(greeting.syn))
        return -ENOTUNIQ;
    if (endpoints_.is_client) return take_datagram(greeting.nonce);
    clients_datagram_port_ = address_in(greeting).port();
    return 0;
}

int Pairing::check_here(const Message& greeting, Claims& claims) {
    const base::Address server = endpoints_.is_client ? address_in(greeting) : endpoints_.local;
    const bool translated = server != endpoints_.dialled;
    // NAT can also give one client's port to another.
    if (!endpoints_.syn.may_be(greeting.syn) ||
        (translated && !(server && endpoints_.syn.known() && greeting.syn.known()))) {
        return -ENOTUNIQ;
    }
    if (translated && endpoints_.is_client) return check_redirected(server, claims);
    Mirror mirror;
    const int result = find(mirror);
    return result < 0 ? result : claims.check_peer(mirror.inode);
}

int Pairing::find(Mirror& mirror) const {
    // Searches often outlast short connections.
    const bool is_open = sys::events_now(endpoints_.fd, POLLRDHUP) == 0;
    const int result = find_mirror(endpoints_.apparent(), endpoints_.peer,
                                   is_open ? Effort::thorough : Effort::quick, mirror);
    if (result == 0 || result == -ENOENT || is_shortage(result)) return result;
    return pairings->table.find(endpoints_.apparent(), endpoints_.peer, began_, mirror);
}

// A client cannot ask the kernel where it was redirected to. But a socket whose peer has our
// address gets its bytes from us, if no other has that address and the bytes still come.
int Pairing::check_redirected(const base::Address& server, Claims& claims) {
    if (!redirected_ && count_connections_from(endpoints_.local) != 1) return -ENOTUNIQ;
    Mirror mirror;
    if (find_mirror(endpoints_.local, server, Effort::quick, mirror) < 0) return -ENOTUNIQ;
    // Each time, since another dialler may have taken the last one's place.
    if (const int result = claims.check_peer(mirror.inode); result < 0) return result;
    if (!redirected_) redirected_ = mirror;
    if (mirror.inode != redirected_->inode) return -ENOTUNIQ;
    return mirror.traffic == redirected_->traffic ? -EAGAIN : 0;
}

}  // namespace rs::shm
