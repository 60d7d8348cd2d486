// Addresses, listeners, and plain operations on sockets.
#pragma once

#include <netinet/in.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <string>
#include <string_view>

#include "tests/support/base.hpp"

namespace rs::test {

struct Address {
    Address() = default;
    explicit Address(const std::string& host, int port = 0);
    static Address local(int fd);
    static Address peer(int fd);

    [[nodiscard]] sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
    [[nodiscard]] const sockaddr* get() const {
        return reinterpret_cast<const sockaddr*>(&storage);
    }
    [[nodiscard]] int family() const { return storage.ss_family; }
    [[nodiscard]] int port() const;
    [[nodiscard]] std::string text() const;

    sockaddr_storage storage{};
    socklen_t length = sizeof storage;
};

// Listens on a free port.
struct Listener {
    explicit Listener(const std::string& host = host4(), int type_flags = 0);
    [[nodiscard]] Fd accept(int flags = 0) const;

    Fd fd;
    Address address;
};

Fd tcp_socket(int family = AF_INET, int type_flags = 0);
// With SOCK_NONBLOCK, the connection may still be in progress.
Fd dial(const Address& address, int type_flags = 0);
// A connection whose end the library does not know: as good as a peer without the library.
Fd dial_unseen(const Address& address);

void set_nonblocking(int fd, bool on = true);
void set_option(int fd, int level, int name, int value);
int option(int fd, int level, int name);
// `name` is SO_RCVTIMEO or SO_SNDTIMEO.
void set_timeout(int fd, int name, int ms);
void set_linger(int fd, int seconds);
int ioctl_value(int fd, unsigned long request);

// Sends all of `text`.
void put(int fd, std::string_view text);
// Exactly `count` bytes, from a blocking or a non-blocking socket.
std::string take(int fd, std::size_t count);
std::string take_to_end(int fd);
// One recv of up to 64 KiB whose bytes do not matter: its count, or -errno.
long try_recv(int fd, int flags = 0);
// One send of one byte, with MSG_NOSIGNAL: 1 or -errno.
long try_send(int fd, int flags = 0);
// Whether a message passes in each direction.
bool talks(int a, int b);
// Sends back what arrives, until EOF.
void echo(int fd);
// Whether a message comes back.
bool echoes(int fd);

inline constexpr int all_events = POLLIN | POLLOUT | POLLPRI | POLLRDHUP;
int events_now(int fd, int events = all_events);
// Waits until one of `events`, an error or a hang-up is reported, and returns what is.
int await(int fd, int events);
// Whether poll comes to report exactly `events`, out of all_events.
bool settles_at(int fd, int events);
// Whether none of `events` is reported for glance_ms.
bool quiet(int fd, int events = POLLIN);
// Waits until FIONREAD reports `count`.
void await_queued(int fd, int count);

// Passes a descriptor over a Unix socket.
void send_descriptor(int channel, int fd);
Fd receive_descriptor(int channel);
struct UnixPair {
    UnixPair();
    Fd a;
    Fd b;
};

inline msghdr message_of(iovec* pieces, std::size_t count) {
    return {nullptr, 0, pieces, count, nullptr, 0, 0};
}

// An epoll set whose events carry the descriptor's number.
struct Epoll {
    Epoll();
    // 0 or -errno.
    [[nodiscard]] long control(int operation, int member, std::uint32_t events = 0) const;
    void add(int member, std::uint32_t events) const;
    void modify(int member, std::uint32_t events) const;
    // One epoll_wait: the events that it reported for `member`, or 0.
    [[nodiscard]] std::uint32_t wait_for(int member, int ms = patience_ms) const;
    // Whether nothing is reported for glance_ms.
    [[nodiscard]] bool quiet() const;

    Fd fd;
};

}  // namespace rs::test
