// Plays seeded random calls on two connections, one the kernel's and one promoted, and compares
// every result. RSTEST_ROUNDS sequences are played. A failure prints its seed and its calls.
//
// Little is ever left unread, so that no result depends on the size of a buffer. The lane gets
// time to catch up before each call: only what the kernel also leaves open is left open.
#include <sys/sendfile.h>
#include <sys/uio.h>

#include <sstream>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr int calls_per_sequence = 60;
constexpr int most_unread = 20'000;

struct End {
    void watch() const {
        set_nonblocking(fd);
        level.add(fd, EPOLLIN | EPOLLOUT | EPOLLRDHUP);
        edge.add(fd, EPOLLIN | EPOLLRDHUP | EPOLLET);
    }

    Fd fd;
    Epoll level;
    Epoll edge;
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    std::pair<std::uint64_t, int> at_last_edge{};
};

// What a call did: its result, and any bytes that it brought.
struct Outcome {
    long value;
    std::string bytes{};
};

struct Call {
    std::string text;
    std::function<Outcome(End&)> make;
    bool extra_is_allowed = false;  // an edge may be reported again after a switch
};

Call sending(Random& random) {
    const std::size_t size = random.one_in(12) ? 0 : random.size(13);
    const std::size_t cut = random.below(size + 1);
    const std::size_t kind = random.below(4);
    const char* const names[] = {"send", "write", "writev", "sendfile"};
    return {std::string(names[kind]) + " " + std::to_string(size), [=](End& end) {
                char* bytes = const_cast<char*>(pattern(end.sent, size).data());
                const iovec pieces[] = {{bytes, cut}, {bytes + cut, size - cut}};
                const int signals = signals_caught();
                long sent = 0;
                if (kind == 0) sent = result(send(end.fd, bytes, size, MSG_NOSIGNAL));
                if (kind == 1) sent = result(write(end.fd, bytes, size));
                if (kind == 2) sent = result(writev(end.fd, pieces, 2));
                if (kind == 3) {
                    sent = result(sendfile(end.fd, file_with({bytes, size}), nullptr, size));
                }
                if (sent > 0) end.sent += sent;
                return Outcome{sent, signals_caught() != signals ? "SIGPIPE" : ""};
            }};
}

Call receiving(Random& random) {
    const std::size_t size = random.one_in(12) ? 0 : random.size(15);
    const std::size_t cut = random.below(size + 1);
    const bool plain = random.one_in(4);
    int flags = 0;
    for (const int flag : {MSG_PEEK, MSG_WAITALL, MSG_TRUNC}) flags |= random.one_in(5) ? flag : 0;
    return {(plain ? "readv " : "recvmsg with flags " + std::to_string(flags) + ", ") +
                std::to_string(size),
            [=](End& end) {
                std::string bytes(size, '-');
                iovec pieces[] = {{bytes.data(), cut}, {bytes.data() + cut, size - cut}};
                msghdr message = message_of(pieces, 2);
                const long got =
                    result(plain ? readv(end.fd, pieces, 2) : recvmsg(end.fd, &message, flags));
                if (got > 0 && (plain || (flags & MSG_PEEK) == 0)) end.received += got;
                return Outcome{got, bytes};
            }};
}

Outcome selected(End& end) {
    fd_set sets[3] = {};
    for (fd_set& set : sets) FD_SET(end.fd, &set);
    timeval now{};
    return {result(select(end.fd + 1, &sets[0], &sets[1], &sets[2], &now))};
}

// An edge with no news does not count. A switch makes one, and so does the delayed ACK of a FIN.
Outcome next_edge(End& end) {
    const std::pair news(end.received + ioctl_value(end.fd, FIONREAD),
                         events_now(end.fd, POLLRDHUP));
    const std::uint32_t events = end.edge.wait_for(end.fd, 0);
    return {std::exchange(end.at_last_edge, news) != news ? events : 0};
}

Call asking(Random& random) {
    const std::uint32_t mask = random.next() & (EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLONESHOT);
    const Call calls[] = {
        {"select", selected},
        {"SO_ERROR", [](End& end) { return Outcome{option(end.fd, SOL_SOCKET, SO_ERROR)}; }},
        {"epoll_wait", [](End& end) { return Outcome{end.level.wait_for(end.fd, 0)}; }},
        {"epoll_wait for an edge", next_edge, true},
        {"EPOLL_CTL_MOD " + std::to_string(mask),
         [=](End& end) { return Outcome{end.level.control(EPOLL_CTL_MOD, end.fd, mask)}; }},
        {"getpeername",
         [](End& end) {
             Address peer;
             return Outcome{result(getpeername(end.fd, peer.get(), &peer.length))};
         }},
        {"close a copy", [](End& end) { return Outcome{Fd(dup(end.fd)).close()}; }},
    };
    return calls[random.below(std::size(calls))];
}

Call disturbing(Random& random) {
    const int how = static_cast<int>(random.below(3));
    const Call calls[] = {
        {"shutdown " + std::to_string(how),
         [=](End& end) { return Outcome{result(shutdown(end.fd, how))}; }},
        {"shutdown 1", [](End& end) { return Outcome{result(shutdown(end.fd, SHUT_WR))}; }},
        {"close", [](End& end) { return Outcome{end.fd.close()}; }},
        {"close with no linger",
         [](End& end) {
             set_linger(end.fd, 0);
             return Outcome{end.fd.close()};
         }},
        {"return",
         [](End& end) {
             if (info(end.fd).send_path != "kernel") request_return(end.fd);
             return Outcome{0};
         }},
    };
    return calls[random.below(std::size(calls))];
}

Call any_call(Random& random, bool may_send) {
    if (random.one_in(20)) return disturbing(random);
    if (random.one_in(3)) return asking(random);
    return may_send && random.one_in(2) ? sending(random) : receiving(random);
}

std::string visible_state(const End (&ends)[2]) {
    std::ostringstream text;
    for (const End& end : ends) {
        if (end.fd < 0) continue;
        int state = option(end.fd, IPPROTO_TCP, TCP_INFO) & 0xff;
        if (state == TCP_FIN_WAIT2) state = TCP_FIN_WAIT1;  // they differ by a delayed ACK
        text << "[poll " << events_now(end.fd) << ", unread " << ioctl_value(end.fd, FIONREAD)
             << ", TCP state " << state << "]";
    }
    return text.str();
}

void play(std::uint64_t seed) {
    End kernel[2];
    End lane[2];
    const Listener listener;
    kernel[0].fd = dial_unseen(listener.address);
    kernel[1].fd = Fd(must(unseen_call(SYS_accept, listener.fd), "accept"));
    lane[0].fd = dial(listener.address);
    lane[1].fd = listener.accept();
    promote(lane[0].fd, lane[1].fd);
    for (const End* end : {&kernel[0], &kernel[1], &lane[0], &lane[1]}) end->watch();

    Random random(seed);
    std::string history = "RSTEST_SEED=" + std::to_string(seed) + "\n";
    for (int step = 0; step < calls_per_sequence; ++step) {
        const std::size_t side = random.below(2);
        if (kernel[side].fd < 0) continue;
        const Fd& other = kernel[1 - side].fd;
        const Call call = any_call(random, other < 0 || ioctl_value(other, FIONREAD) < most_unread);
        const Outcome right = call.make(kernel[side]);
        const Outcome got = call.make(lane[side]);
        history += "ab"[side] + (": " + call.text) + " = " + std::to_string(right.value) + "\n";
        if (got.value != right.value && !(call.extra_is_allowed && right.value == 0)) {
            fail(history + "but the lane gave " + std::to_string(got.value));
        }
        if (got.bytes != right.bytes) fail(history + "but the lane gave other bytes or signals");
        if (!eventually([&] { return visible_state(lane) == visible_state(kernel); })) {
            fail(history + "leaves " + visible_state(kernel) + "\nbut on the lane " +
                 visible_state(lane));
        }
    }
}

}  // namespace

TEST_CASE("random calls give the kernel's results") {
    catch_signal(SIGPIPE);
    const std::uint64_t rounds = setting("RSTEST_ROUNDS", 500);
    for (std::uint64_t round = 0; round < rounds; ++round)
        REQUIRE_NOTHROW(play(first_seed() + round));
}

}  // namespace rs::test
