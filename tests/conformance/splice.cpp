// splice between a socket and a pipe. A lane serves the calls that cannot block.
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>

#include <thread>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr std::size_t plenty = 1 << 24;

long splice_now(int from, int to, std::size_t length = plenty) {
    return result(splice(from, nullptr, to, nullptr, length, SPLICE_F_MOVE | SPLICE_F_NONBLOCK));
}

void fill_pipe(const Pipe& pipe, std::string_view text) {
    expect(write(pipe.in, text.data(), text.size()) == std::ssize(text), "room in the pipe");
}

std::string drain_pipe(const Pipe& pipe) {
    std::string text(ioctl_value(pipe.out, FIONREAD), '\0');
    expect(read(pipe.out, text.data(), text.size()) == std::ssize(text), "the pipe's bytes");
    return text;
}

// As an edge-triggered proxy does, until `from` ends.
void relay(int from, int to) {
    const Pipe pipe;
    const Epoll set;
    for (const int fd : {from, to}) set_nonblocking(fd);
    set.add(from, EPOLLIN | EPOLLET);
    set.add(to, EPOLLOUT | EPOLLET);
    for (long held = 0;;) {
        const long taken = splice_now(from, pipe.in);
        const long given = splice_now(pipe.out, to);
        expect(taken >= 0 || taken == -EAGAIN, "bytes from the socket");
        expect(given > 0 || given == -EAGAIN, "bytes from the pipe");
        held += std::max(taken, 0L) - std::max(given, 0L);
        if (taken == 0 && held == 0) return;
        epoll_event event{};
        if (taken <= 0 && given < 0)
            expect(epoll_wait(set.fd, &event, 1, patience_ms) == 1, "an edge");
    }
}

// Has relay() move `size` bytes from `in.a` to `out.b`, and checks them.
void pass_through(const Pair& in, const Pair& out, std::uint64_t size) {
    const auto succeeds = [](auto job) { return Background([job] { return job(), 0L; }); };
    Background source = succeeds([&] {
        put_pattern(in.a, size);
        must(shutdown(in.a, SHUT_WR), "shutdown");
    });
    Background sink = succeeds([&] { take_pattern(out.b, size); });
    relay(in.b, out.a);
    REQUIRE(source.get() == 0);
    REQUIRE(sink.get() == 0);
}

}  // namespace

TEST_CASE("a proxy that splices keeps its lanes", "[splice]") {
    constexpr std::uint64_t size = 8 << 20;
    const Pair in(Start::leaves_lane);
    const Pair out(Start::leaves_lane);
    pass_through(in, out, size);
    if (!lane_expected()) return;
    REQUIRE(info(out.a).reason != "splice");
    REQUIRE(info(in.b).reason != "splice");
    REQUIRE(kernel_received(in.b) < size / 2 + info(in.a).pauses * size);
    REQUIRE(kernel_received(out.b) < size / 2 + info(out.a).pauses * size);
}

TEST_CASE("a proxy that splices loses nothing as its lanes come and go", "[splice]") {
    const Pair in(Start::unpromoted);
    const Pair out(Start::unpromoted);
    std::uint64_t size = 24 << 20;
    SECTION("with default buffers") {}
    SECTION("with small ones") {
        size = 2 << 20;
        for (const int fd : {+in.a, +out.a}) set_option(fd, SOL_SOCKET, SO_SNDBUF, 16384);
    }
    const int ends[] = {in.a, in.b, out.a, out.b};
    const std::jthread disturber([&](const std::stop_token& token) {
        for (Random random(1); !token.stop_requested(); sleep_ms(2))
            request_return(ends[random.below(4)]);
    });
    pass_through(in, out, size);
}

TEST_CASE("splice takes from a socket only what the pipe has room for", "[splice]") {
    const Pair p;
    const Pipe pipe;
    set_nonblocking(p.b);
    REQUIRE(splice_now(p.b, pipe.in) == -EAGAIN);
    must(fcntl(pipe.in, F_SETPIPE_SZ, 2 * getpagesize()), "F_SETPIPE_SZ");
    fill_pipe(pipe, std::string(2UL * getpagesize(), '-'));
    put(p.a, "abcdef");
    await_queued(p.b, 6);
    REQUIRE(splice_now(p.b, pipe.in) == -EAGAIN);
    drain_pipe(pipe);
    REQUIRE(splice_now(p.b, pipe.in, 0) == 0);
    REQUIRE(splice_now(p.b, pipe.in, 1) == 1);
    REQUIRE(splice_now(p.b, pipe.in, 2) == 2);
    REQUIRE(drain_pipe(pipe) == "abc");
    REQUIRE(take(p.b, 3) == "def");
}

TEST_CASE("splice leaves in the pipe what a full socket has no room for", "[splice]") {
    const Pair p(Start::leaves_lane);
    const Pipe pipe;
    set_nonblocking(p.a);
    REQUIRE(splice_now(pipe.out, p.a) == -EAGAIN);
    std::uint64_t sent = 0;
    for (long count = 0; count != -EAGAIN; count = splice_now(pipe.out, p.a)) {
        REQUIRE(count >= 0);
        sent += count;
        if (ioctl_value(pipe.out, FIONREAD) == 0) fill_pipe(pipe, pattern(sent, 50'000));
    }
    const std::string left = drain_pipe(pipe);
    REQUIRE(!left.empty());
    verify(sent, left);
    take_pattern(p.b, sent);
    REQUIRE(quiet(p.b));
}

TEST_CASE("splice meets the end of a pipe or a stream, and takes nothing", "[splice]") {
    Pair p(Start::leaves_lane);
    Pipe pipe;
    catch_signal(SIGPIPE);
    const int signals = signals_caught();
    set_nonblocking(p.a);
    SECTION("a pipe with no writer") {
        pipe.in.close();
        REQUIRE(splice_now(pipe.out, p.a) == 0);
    }
    SECTION("a pipe with no reader") {
        put(p.b, "kept");
        await_queued(p.a, 4);
        pipe.out.close();
        REQUIRE(splice_now(p.a, pipe.in) == -EPIPE);
        REQUIRE(signals_caught() == signals + 1);
        REQUIRE(take(p.a, 4) == "kept");
    }
    SECTION("a socket that is shut for writing") {
        fill_pipe(pipe, "kept");
        must(shutdown(p.a, SHUT_WR), "shutdown");
        REQUIRE(splice_now(pipe.out, p.a) == -EPIPE);
        REQUIRE(signals_caught() == signals + 1);
        REQUIRE(drain_pipe(pipe) == "kept");
    }
    SECTION("a peer that has reset") {
        fill_pipe(pipe, "kept");
        set_linger(p.b, 0);
        p.b.close();
        await(p.a, POLLERR);
        REQUIRE(splice_now(pipe.out, p.a) == -ECONNRESET);
        REQUIRE(drain_pipe(pipe) == "kept");
    }
    SECTION("a peer that has closed") {
        put(p.b, "last");
        p.b.close();
        await(p.a, POLLRDHUP);
        REQUIRE(splice_now(p.a, pipe.in) == 4);
        REQUIRE(splice_now(p.a, pipe.in) == 0);
    }
}

TEST_CASE("a splice follows the bytes that MSG_MORE has held back", "[splice]") {
    const Pair p(Start::leaves_lane);
    const Pipe pipe;
    set_nonblocking(p.a);
    for (int i = 0; i < 20; ++i) {
        REQUIRE(send(p.a, "head ", 5, MSG_MORE) == 5);
        fill_pipe(pipe, "body");
        await(p.a, POLLOUT);
        REQUIRE(splice_now(pipe.out, p.a) == 4);
        REQUIRE(take(p.b, 9) == "head body");
    }
    promote(p.a, p.b);
}

TEST_CASE("a splice with wrong arguments fails, and moves nothing", "[splice]") {
    const Pair p(Start::leaves_lane);
    const Pipe pipe;
    set_nonblocking(p.b);
    put(p.a, "kept");
    loff_t offset = 0;
    SECTION("an offset") {
        REQUIRE(result(splice(p.b, nullptr, pipe.in, &offset, 4, SPLICE_F_NONBLOCK)) == -ESPIPE);
    }
    SECTION("the pipe's other end") {
        REQUIRE(splice_now(p.b, pipe.out) == -EBADF);
    }
    SECTION("a negative length") {
        REQUIRE(splice_now(p.b, pipe.in, SIZE_MAX) == -EINVAL);
    }
    SECTION("no pipe") {
        REQUIRE(splice_now(p.b, p.a) == -EINVAL);
    }
    REQUIRE(take(p.b, 4) == "kept");
}

TEST_CASE("a blocking splice, and sendfile, take a socket's next bytes", "[splice]") {
    const Pair p(Start::leaves_lane);
    const Pipe pipe;
    put(p.a, "abcdef");
    REQUIRE(take(p.b, 2) == "ab");
    SECTION("splice") {
        REQUIRE(splice(p.b, nullptr, pipe.in, nullptr, 2, 0) == 2);
    }
    SECTION("sendfile") {
        REQUIRE(sendfile(pipe.in, p.b, nullptr, 2) == 2);
    }
    REQUIRE(take(p.b, 2) == "ef");
    put(p.b, "<");
    REQUIRE(splice(pipe.out, nullptr, p.b, nullptr, 2, 0) == 2);
    put(p.b, ">");
    REQUIRE(take(p.a, 4) == "<cd>");
}

TEST_CASE("splice reads bytes whose sender has gone", "[splice]") {
    Remote remote([](int fd) { put(fd, "left behind"); });
    REQUIRE(remote.child.wait() == 0);
    const Pipe pipe;
    REQUIRE(splice(remote.fd, nullptr, pipe.in, nullptr, 100, 0) == 11);
    REQUIRE(splice(remote.fd, nullptr, pipe.in, nullptr, 100, 0) == 0);
}

}  // namespace rs::test
