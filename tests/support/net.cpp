#include "tests/support/net.hpp"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

namespace rs::test {
namespace {

// After a call that gave `value`: whether to make it again. Throws on a real error.
bool again(long value, int fd, int events, const char* what) {
    if (value >= 0) return false;
    if (errno == EAGAIN) {
        await(fd, events);
    } else if (errno != EINTR) {
        must(value, what);
    }
    return true;
}

std::size_t receive_some(int fd, char* buffer, std::size_t room) {
    for (;;) {
        const ssize_t got = recv(fd, buffer, room, 0);
        if (!again(got, fd, POLLIN, "recv")) return got;
    }
}

struct DescriptorMessage {
    DescriptorMessage() {
        header.msg_iov = &piece;
        header.msg_iovlen = 1;
        header.msg_control = control;
        header.msg_controllen = sizeof control;
    }
    char byte = 0;
    iovec piece{&byte, 1};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
    msghdr header{};
};

}  // namespace

Address::Address(const std::string& host, int port) {
    addrinfo hints{};
    hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
        fail("not an address: " + host);
    }
    length = found->ai_addrlen;
    std::memcpy(&storage, found->ai_addr, length);
    freeaddrinfo(found);
}

Address Address::local(int fd) {
    Address address;
    must(getsockname(fd, address.get(), &address.length), "getsockname");
    return address;
}

Address Address::peer(int fd) {
    Address address;
    must(getpeername(fd, address.get(), &address.length), "getpeername");
    return address;
}

int Address::port() const {
    return ntohs(reinterpret_cast<const sockaddr_in*>(&storage)->sin_port);
}

std::string Address::text() const {
    char host[NI_MAXHOST] = "?";
    getnameinfo(get(), length, host, sizeof host, nullptr, 0, NI_NUMERICHOST);
    return std::string(host) + " " + std::to_string(port());
}

Listener::Listener(const std::string& host, int type_flags) : address(host) {
    fd = tcp_socket(address.family(), type_flags);
    must(bind(fd, address.get(), address.length), "bind");
    must(listen(fd, 1024), "listen");
    address = Address::local(fd);
}

Fd Listener::accept(int flags) const {
    for (;;) {
        const int accepted = accept4(fd, nullptr, nullptr, flags);
        if (!again(accepted, fd, POLLIN, "accept4")) return Fd(accepted);
    }
}

Fd tcp_socket(int family, int type_flags) {
    Fd fd(must(socket(family, SOCK_STREAM | type_flags, 0), "socket"));
    // Accepted sockets inherit it. With Nagle's delays, "nothing arrives" would prove nothing.
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    return fd;
}

Fd dial(const Address& address, int type_flags) {
    Fd fd = tcp_socket(address.family(), type_flags);
    if (connect(fd, address.get(), address.length) != 0 && errno != EINPROGRESS) {
        must(-1, "connect");
    }
    return fd;
}

Fd dial_unseen(const Address& address) {
    Fd fd(must(unseen_call(SYS_socket, address.family(), SOCK_STREAM), "socket"));
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    must(unseen_call(SYS_connect, fd, word(address.get()), address.length), "connect");
    return fd;
}

void set_nonblocking(int fd, bool on) {
    const int flags = must(fcntl(fd, F_GETFL), "F_GETFL");
    must(fcntl(fd, F_SETFL, on ? flags | O_NONBLOCK : flags & ~O_NONBLOCK), "F_SETFL");
}

void set_option(int fd, int level, int name, int value) {
    must(setsockopt(fd, level, name, &value, sizeof value), "setsockopt");
}

int option(int fd, int level, int name) {
    int value = 0;
    socklen_t length = sizeof value;
    must(getsockopt(fd, level, name, &value, &length), "getsockopt");
    return value;
}

void set_timeout(int fd, int name, int ms) {
    const timeval limit{ms / 1000, ms % 1000 * 1000L};
    must(setsockopt(fd, SOL_SOCKET, name, &limit, sizeof limit), "setsockopt");
}

void set_linger(int fd, int seconds) {
    const linger value{1, seconds};
    must(setsockopt(fd, SOL_SOCKET, SO_LINGER, &value, sizeof value), "SO_LINGER");
}

int ioctl_value(int fd, unsigned long request) {
    int value = -1;
    must(ioctl(fd, request, &value), "ioctl");
    return value;
}

void put(int fd, std::string_view text) {
    while (!text.empty()) {
        const ssize_t sent = send(fd, text.data(), text.size(), MSG_NOSIGNAL);
        if (!again(sent, fd, POLLOUT, "send")) text.remove_prefix(sent);
    }
}

std::string take(int fd, std::size_t count) {
    std::string text(count, '\0');
    for (std::size_t done = 0; done < count;) {
        const std::size_t got = receive_some(fd, &text[done], count - done);
        if (got == 0) fail("EOF after " + std::to_string(done) + " of " + std::to_string(count));
        done += got;
    }
    return text;
}

std::string take_to_end(int fd) {
    std::string text;
    char piece[65536];
    while (const std::size_t got = receive_some(fd, piece, sizeof piece)) text.append(piece, got);
    return text;
}

long try_recv(int fd, int flags) {
    // Not on the stack: a cancelled thread would leave a sanitizer's marks there.
    static thread_local char piece[65536];
    return result(recv(fd, piece, sizeof piece, flags));
}

long try_send(int fd, int flags) {
    return result(send(fd, "x", 1, flags | MSG_NOSIGNAL));
}

bool talks(int a, int b) {
    put(a, "ping");
    if (take(b, 4) != "ping") return false;
    put(b, "pong");
    return take(a, 4) == "pong";
}

void echo(int fd) {
    char piece[65536];
    while (const std::size_t got = receive_some(fd, piece, sizeof piece)) put(fd, {piece, got});
}

bool echoes(int fd) {
    put(fd, "echo");
    return take(fd, 4) == "echo";
}

int events_now(int fd, int events) {
    pollfd entry{fd, static_cast<short>(events), 0};
    must(poll(&entry, 1, 0), "poll");
    return entry.revents;
}

int await(int fd, int events) {
    pollfd entry{fd, static_cast<short>(events), 0};
    long ready = -EINTR;
    while (ready == -EINTR) ready = result(poll(&entry, 1, patience_ms));
    if (ready != 1) fail("poll never reported events " + std::to_string(events));
    return entry.revents;
}

bool settles_at(int fd, int events) {
    if (eventually([&] { return events_now(fd) == events; })) return true;
    fail("poll reports " + std::to_string(events_now(fd)) + ", not " + std::to_string(events));
}

bool quiet(int fd, int events) {
    pollfd entry{fd, static_cast<short>(events), 0};
    return poll(&entry, 1, glance_ms) == 0;
}

void await_queued(int fd, int count) {
    if (eventually([&] { return ioctl_value(fd, FIONREAD) == count; })) return;
    fail("FIONREAD is " + std::to_string(ioctl_value(fd, FIONREAD)) + ", not " +
         std::to_string(count));
}

void send_descriptor(int channel, int fd) {
    DescriptorMessage message;
    cmsghdr* control = CMSG_FIRSTHDR(&message.header);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof fd);
    std::memcpy(CMSG_DATA(control), &fd, sizeof fd);
    must(sendmsg(channel, &message.header, 0), "sendmsg");
}

Fd receive_descriptor(int channel) {
    DescriptorMessage message;
    must(recvmsg(channel, &message.header, 0), "recvmsg");
    const cmsghdr* control = CMSG_FIRSTHDR(&message.header);
    if (control == nullptr) fail("no descriptor came");
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(control), sizeof fd);
    return Fd(fd);
}

UnixPair::UnixPair() {
    int ends[2];
    must(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), "socketpair");
    a = Fd(ends[0]);
    b = Fd(ends[1]);
}

Epoll::Epoll() : fd(must(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {}

long Epoll::control(int operation, int member, std::uint32_t events) const {
    epoll_event event{events, {.fd = member}};
    return result(epoll_ctl(fd, operation, member, &event));
}

void Epoll::add(int member, std::uint32_t events) const {
    must(control(EPOLL_CTL_ADD, member, events), "EPOLL_CTL_ADD");
}

void Epoll::modify(int member, std::uint32_t events) const {
    must(control(EPOLL_CTL_MOD, member, events), "EPOLL_CTL_MOD");
}

std::uint32_t Epoll::wait_for(int member, int ms) const {
    epoll_event events[64];
    const int count = must(epoll_wait(fd, events, 64, ms), "epoll_wait");
    for (int i = 0; i < count; ++i) {
        if (events[i].data.fd == member) return events[i].events;
    }
    return 0;
}

bool Epoll::quiet() const {
    epoll_event event{};
    return epoll_wait(fd, &event, 1, glance_ms) == 0;
}

}  // namespace rs::test
