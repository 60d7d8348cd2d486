// outage-peer serve|dial ADDRESS PORT: a connection on RC for each way of leaving it, all at once.
//
// It prints "ready" when they are promoted. At the end of its input, by when the server is stopped
// or unreachable, the dialler writes and leaves, and prints "left" when every one of those calls
// has returned or has a child to go on. Each side then fails unless every byte arrived, and every
// stream ended cleanly.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <list>

#include "tests/support/lane.hpp"

namespace {

using namespace rs::test;

constexpr std::size_t size = 60'000;
// These close the socket. The rest hand it over, and go on talking.
enum Way : char { closes, exits, execs, system_call, stdio, seteuid_call, daemonizes, way_count };

void leave(Way way, int fd) {
    if (way == closes) close(fd);
    if (way == exits) _exit(0);
    if (way == execs) {
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        execl("/bin/true", "true", nullptr);
    }
    fcntl(fd, F_SETFD, 0);
    if (way == system_call) expect(system("true") == 0, "a command");
    if (way == stdio) expect(fdopen(fd, "r+") != nullptr, "a stream");
    if (way == seteuid_call) must(seteuid(geteuid()), "seteuid");
}

void serve(int fd) {
    const char way = take(fd, 1)[0];
    follow_promotion(fd);
    while (way == daemonizes && quiet(fd)) put(fd, ".");
    pollfd bytes{fd, POLLIN, 0};
    poll(&bytes, 1, -1);
    take_pattern(fd, size);
    if (way > execs) put(fd, "thanks");
    expect(try_recv(fd) == 0, "a clean EOF");
}

void dial_and_leave(const Address& address, Way way, bool forks, const Gate& ready,
                    const Gate& broken, const Gate& left) {
    const int fd = dial(address).release();
    put(fd, std::string(1, way));
    lead_promotion(fd);
    if (forks) expect(Child([] { _exit(0); }).wait() == 0, "a child");
    ready.open();
    broken.wait();
    put_pattern(fd, size);
    leave(way, fd);
    if (way <= execs) return;
    left.open();
    char reply[6];
    expect(recv(fd, reply, sizeof reply, MSG_WAITALL) == sizeof reply &&
               std::string_view(reply, sizeof reply) == "thanks",
           "the reply");
}

// The lane is never idle, so only the peer can say where its bytes resume.
void dial_and_daemonize(const Address& address, const Gate& ready, const Gate& broken,
                        const Gate& left) {
    Pipe thanked;
    Child parent([&] {
        const int fd = dial(address).release();
        put(fd, std::string(1, daemonizes));
        lead_promotion(fd);
        ready.open();
        Background until_broken([&] { return broken.wait(), 0; });
        for (; !until_broken.done(); sleep_ms(20)) try_recv(fd, MSG_DONTWAIT);
        until_broken.get();
        put_pattern(fd, size);
        if (must(fork(), "fork") != 0) _exit(0);
        left.open();
        std::string reply;
        for (char byte = 0; !reply.ends_with("thanks") && read(fd, &byte, 1) == 1;) reply += byte;
        if (reply.ends_with("thanks")) must(write(thanked.in, "!", 1), "write");
    });
    thanked.in.close();
    char byte = 0;
    expect(read(thanked.out, &byte, 1) == 1 && parent.wait() == 0, "the daemon's reply");
}

void say(const char* word) {
    std::puts(word);
    std::fflush(stdout);
}

}  // namespace

int main(int /*argc*/, char** argv) {
    const Address address(argv[2], std::stoi(argv[3]));
    constexpr int count = 2 * way_count;
    std::list<Child> children;
    if (std::string_view(argv[1]) == "serve") {
        const Fd listener = tcp_socket();
        must(bind(listener, address.get(), address.length), "bind");
        must(listen(listener, count), "listen");
        for (int i = 0; i < count; ++i) {
            const Fd fd(must(accept(listener, nullptr, nullptr), "accept"));
            children.emplace_back([&] { serve(fd); });
        }
    } else {
        const Gate ready;
        const Gate broken;
        const Gate left;
        for (int i = 0; i < count; ++i) {
            children.emplace_back([&] {
                if (i / 2 == daemonizes) return dial_and_daemonize(address, ready, broken, left);
                dial_and_leave(address, Way(i / 2), i % 2 != 0, ready, broken, left);
            });
            ready.wait();
        }
        say("ready");
        std::getchar();
        for (int i = 0; i < count; ++i) broken.open();
        for (int i = 0; i < count; ++i) {
            if (i / 2 > execs) {
                left.wait();
            } else {
                expect(children.front().wait() == 0, "an exit");
                children.pop_front();
            }
        }
        say("left");
    }
    int failures = 0;
    for (Child& child : children) failures += child.wait() != 0;
    return failures;
}
