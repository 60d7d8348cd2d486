#include "core/rc/rendezvous.hpp"

#include "core/base/sys.hpp"
#include "core/verbs/device.hpp"
#include "core/verbs/interfaces.hpp"

namespace rs::rc {
namespace {

// The CM picks ports from the range that TCP picks from, so a dial with a port of its own could
// hold the one that a TCP client on this host must listen on. This is above the default range.
constexpr std::uint16_t dial_port = 65535;

void mix(std::uint32_t& hash, const base::Address& address) {
    const auto add = [&hash](std::uint8_t byte) { hash = (hash ^ byte) * 16777619U; };  // FNV-1a
    const in6_addr bytes = address.as_v6();
    for (const std::uint8_t byte : bytes.s6_addr) add(byte);
    add(address.port() >> 8);
    add(address.port() & 0xFF);
}

// -ENODEV if no device serves it.
int bind_exactly(verbs::CmId& cm, const base::Address& address, bool shared) {
    int error = cm.open(RDMA_PS_TCP);
    if (error == 0 && shared) error = cm.set_flag(RDMA_OPTION_ID_REUSEADDR, true);
    if (error == 0) error = cm.bind(address.get());
    if (error == 0 && cm.get()->verbs == nullptr) error = -ENODEV;
    return error == -EADDRNOTAVAIL ? -ENODEV : error;
}

int bind_to_device(verbs::CmId& cm, base::Address& address, bool shared) {
    if (!address.is_loopback()) return bind_exactly(cm, address, shared);
    std::vector<base::Address> own;
    if (const int error = verbs::Interface().addresses(own)) return error;
    for (const base::Address& found : own) {
        if (found.is_loopback()) continue;
        const int error = bind_exactly(cm, found.with_port(address.port()), shared);
        if (error == -ENODEV) continue;
        address = found.with_port(address.port());
        return error;
    }
    return -ENODEV;
}

}  // namespace

LaneName name_of(const Endpoints& endpoints) {
    const base::Address& client = endpoints.is_client ? endpoints.local : endpoints.peer;
    const base::Address& server = endpoints.is_client ? endpoints.peer : endpoints.local;
    std::uint32_t digest = 2166136261U;
    mix(digest, client);
    mix(digest, server);
    return {server.port(), digest, 0};
}

bool allows_iwarp(const config::Policy& policy) {
    return policy.require || policy.via_given;
}

int bind_listener(verbs::CmId& cm, base::Address& address) {
    return bind_to_device(cm, address, false);
}

int bind_dialler(verbs::CmId& cm, base::Address& address) {
    address = address.with_port(dial_port);
    const int error = bind_to_device(cm, address, true);
    // On iWARP the source port is a TCP port, which TCP's clients avoid by themselves.
    if (error == 0 ? !is_iwarp(cm) : error != -EADDRINUSE) return error;
    address = address.with_port(0);
    return bind_to_device(cm, address, false);
}

bool is_iwarp(const verbs::CmId& bound) {
    return verbs::is_iwarp(bound.get()->verbs);
}

bool TcpKnock::answered(const base::Address& listener) {
    const auto connect = [&] { return verbs::api().connect_tcp(socket_.get(), listener); };
    const int last = socket_ ? connect() : -ENOTCONN;
    if (last == -EALREADY) return false;
    socket_.reset();
    if (last == 0 || last == -EISCONN) return true;
    socket_.open([&] {
        return sys::call(SYS_socket, listener.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC,
                         0);
    });
    connect();
    return false;
}

}  // namespace rs::rc
