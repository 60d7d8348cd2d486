#include "tools/fabric/connection.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/syscall.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <vector>

namespace rs::fabric {
namespace {

using tools::Descriptor;

constexpr unsigned seconds_to_connect = 15;

std::string last_error() {
    return errno == EINTR ? "no answer in time" : std::strerror(errno);
}

Descriptor open_socket(const Address& address, Kind kind) {
    const int family = address.storage.ss_family;
    return Descriptor(kind == Kind::plain
                          ? static_cast<int>(syscall(SYS_socket, family, SOCK_STREAM, 0))
                          : socket(family, SOCK_STREAM, 0));
}

void set_option(const Descriptor& socket, int level, int name, int value) {
    setsockopt(socket.get(), level, name, &value, sizeof value);
}

std::vector<Address> resolve(const std::string& host, unsigned port) {
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* found = nullptr;
    if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found))
        throw Failure{host + ": " + gai_strerror(error), "Give an address of the RDMA interface."};
    std::vector<Address> addresses;
    for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
        addresses.push_back({.length = each->ai_addrlen});
        std::memcpy(addresses.back().get(), each->ai_addr, each->ai_addrlen);
    }
    freeaddrinfo(found);
    return addresses;
}

Descriptor connect_to(const std::vector<Address>& addresses, Kind kind) {
    std::string problem;
    for (const Address& address : addresses) {
        Descriptor socket = open_socket(address, kind);
        set_deadline(seconds_to_connect);
        if (socket && connect(socket.get(), address.get(), address.length) == 0) return socket;
        problem = last_error();
        problem.insert(0, "cannot connect to " + address.text() + ": ");
    }
    throw Failure{problem,
                  "Start rsocket-fabric on that host first, with the same port, and let that TCP "
                  "port through its firewall."};
}

Descriptor listen_on(const std::vector<Address>& addresses, Kind kind) {
    std::string problem;
    for (const Address& address : addresses) {
        Descriptor socket = open_socket(address, kind);
        if (socket) {
            set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
            if (address.storage.ss_family == AF_INET6)
                set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
            if (bind(socket.get(), address.get(), address.length) == 0 &&
                listen(socket.get(), 1) == 0) {
                return socket;
            }
        }
        problem = last_error();
    }
    throw Failure{"cannot listen: " + problem,
                  "Choose a free port with --port, and bind only to an address of this host."};
}

std::vector<Address> every_address(unsigned port) {
    return {resolve("::", port).front(), resolve("0.0.0.0", port).front()};
}

[[noreturn]] void broke(ssize_t result) {
    throw Failure{result == 0 ? "the other end closed the connection" : last_error(),
                  "See what the other end printed, and run both again with RS_LOG=info."};
}

}  // namespace

std::string Address::text() const {
    char host[NI_MAXHOST] = "";
    getnameinfo(get(), length, host, sizeof host, nullptr, 0, NI_NUMERICHOST);
    constexpr std::string_view mapped = "::ffff:";
    return std::string_view(host).starts_with(mapped) ? host + mapped.size() : host;
}

// Not SO_RCVTIMEO, which would change the waits that are measured.
void set_deadline(unsigned seconds) {
    struct sigaction interrupt = {};
    // Again and again, since it may come between two calls or only cut one short.
    interrupt.sa_handler = [](int) { alarm(1); };
    sigaction(SIGALRM, &interrupt, nullptr);
    alarm(seconds);
}

Connection::Connection(Descriptor socket) : socket_(std::move(socket)) {
    set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

Connection Connection::dial(const std::string& host, unsigned port) {
    return Connection(connect_to(resolve(host, port), Kind::plain));
}

Connection Connection::dial(const Address& address, Kind kind) {
    return Connection(connect_to({address}, kind));
}

void Connection::send(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
        const ssize_t count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
        if (count <= 0) broke(count);
        bytes = bytes.subspan(count);
    }
}

void Connection::receive(std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
        const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), 0);
        if (count <= 0) broke(count);
        bytes = bytes.subspan(count);
    }
}

Address Connection::local() const {
    Address address;
    if (getsockname(socket_.get(), address.get(), &address.length) != 0) broke(-1);
    return address;
}

Address Connection::peer() const {
    Address address;
    if (getpeername(socket_.get(), address.get(), &address.length) != 0) broke(-1);
    return address;
}

rspreload_info Connection::info() const {
    rspreload_info info{};
    socklen_t length = sizeof info;
    if (getsockopt(socket_.get(), RSPRELOAD_SOL, RSPRELOAD_INFO, &info, &length) != 0)
        throw Failure{"the library is not at work in this process", "Run rsocket-run --check."};
    return info;
}

Listener::Listener(const std::string& host, unsigned port)
    : socket_(listen_on(host.empty() ? every_address(port) : resolve(host, port), Kind::plain)) {}

Listener::Listener(const Address& address, Kind kind) : socket_(listen_on({address}, kind)) {}

Connection Listener::accept() const {
    Descriptor socket(::accept(socket_.get(), nullptr, nullptr));
    if (!socket) broke(-1);
    return Connection(std::move(socket));
}

}  // namespace rs::fabric
