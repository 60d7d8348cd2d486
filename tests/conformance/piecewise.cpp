// Calls that are one step to the kernel, and that a lane serves in several.
#include <sys/sendfile.h>
#include <sys/time.h>

#include <csetjmp>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr std::size_t file_size = 24 << 20;

sigjmp_buf next_step;

// Repeats `step` until it gives false, while a timer's handler keeps jumping out of it.
void repeat_among_jumps(const std::function<bool()>& step) {
    set_handler(SIGALRM, [](int) { siglongjmp(next_step, 1); });
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &alarm, nullptr);
    const itimerval often{{0, 300}, {0, 300}};
    setitimer(ITIMER_REAL, &often, nullptr);
    sigsetjmp(next_step, 1);
    pthread_sigmask(SIG_UNBLOCK, &alarm, nullptr);
    while (step()) continue;
    pthread_sigmask(SIG_BLOCK, &alarm, nullptr);
    const itimerval never{};
    setitimer(ITIMER_REAL, &never, nullptr);
}

Remote reader_of(std::size_t size) {
    return Remote([size](int fd) {
        const Ending ending = take_pattern_to_end(fd);
        REQUIRE((ending.result == 0 && ending.offset == size));
    });
}

}  // namespace

TEST_CASE("sendfile has moved its offset when a handler jumps out", "[signals][one-host]") {
    const Fd file = file_with(long_pattern(file_size));
    Remote remote = reader_of(file_size);
    off_t offset = 0;
    off_t* const given = GENERATE(false, true) ? &offset : nullptr;
    repeat_among_jumps([&] { return sendfile(remote.fd, file, given, file_size) != 0; });
    REQUIRE((info(remote.fd).lane_sent != 0) == lane_expected());
    remote.fd.close();
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("sendmmsg has stored its lengths when a handler jumps out", "[signals][one-host]") {
    std::string bytes = long_pattern(file_size);
    Remote remote = reader_of(file_size);
    iovec piece{bytes.data(), bytes.size()};
    mmsghdr message{message_of(&piece, 1), 0};
    sigset_t all;
    sigfillset(&all);
    repeat_among_jumps([&] {
        sigset_t outer;
        pthread_sigmask(SIG_BLOCK, &all, &outer);
        const std::size_t sent = std::exchange(message.msg_len, 0);
        piece = {static_cast<char*>(piece.iov_base) + sent, piece.iov_len - sent};
        pthread_sigmask(SIG_SETMASK, &outer, nullptr);
        sendmmsg(remote.fd, &message, 1, 0);
        return piece.iov_len != 0;
    });
    REQUIRE((info(remote.fd).lane_sent != 0) == lane_expected());
    remote.fd.close();
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("recvmmsg has stored its lengths when a handler jumps out", "[signals][one-host]") {
    const Remote remote([](int fd) { put_pattern(fd, file_size); });
    std::string bytes(file_size, 0);
    iovec piece{bytes.data(), bytes.size()};
    mmsghdr message{message_of(&piece, 1), 0};
    sigset_t all;
    sigfillset(&all);
    repeat_among_jumps([&] {
        sigset_t outer;
        pthread_sigmask(SIG_BLOCK, &all, &outer);
        const std::size_t got = std::exchange(message.msg_len, 0);
        piece = {static_cast<char*>(piece.iov_base) + got, piece.iov_len - got};
        pthread_sigmask(SIG_SETMASK, &outer, nullptr);
        return recvmmsg(remote.fd, &message, 1, 0, nullptr) != 1 || message.msg_len != 0;
    });
    REQUIRE(piece.iov_len == 0);
    verify(0, std::string_view(bytes).substr(0, pattern_period));
    REQUIRE((info(remote.fd).lane_received != 0) == lane_expected());
}

TEST_CASE("splice has no bytes in hand when a handler jumps out", "[signals][one-host]") {
    const Remote remote([](int fd) { put_pattern(fd, file_size); });
    set_nonblocking(remote.fd);
    Pipe pipe;
    Child reader([&] {
        pipe.in.close();
        std::string bytes(1 << 16, 0);
        std::uint64_t offset = 0;
        while (const std::size_t count = must(read(pipe.out, bytes.data(), bytes.size()), "read"))
            verify(std::exchange(offset, offset + count), {bytes.data(), count});
        REQUIRE(offset == file_size);
    });
    repeat_among_jumps([&] {
        return splice(remote.fd, nullptr, pipe.in, nullptr, file_size, SPLICE_F_NONBLOCK) != 0;
    });
    pipe.in.close();
    REQUIRE(reader.wait() == 0);
    REQUIRE((info(remote.fd).lane_received != 0) == lane_expected());
}

TEST_CASE("sendfile sends nothing of a file that takes its file's number", "[threads]") {
    Pair p(Start::leaves_lane);
    const Fd file = file_with(long_pattern(file_size));
    const Fd other = file_with(std::string(file_size, 'x'));
    Background sender([&] {
        const long count = result(sendfile(p.a, file, nullptr, file_size));
        shutdown(p.a, SHUT_WR);
        return count;
    });
    REQUIRE(sender.blocked());
    sleep_ms(300);  // past a pause
    must(dup2(other, file), "dup2");
    const Ending ending = take_pattern_to_end(p.b);
    REQUIRE(sender.get() == static_cast<long>(ending.offset));
    REQUIRE(lseek(other, 0, SEEK_CUR) == 0);
}

TEST_CASE("sendfile is no cancellation point", "[threads]") {
    const Pair p(Start::leaves_lane);
    const Fd file = file_with(long_pattern(file_size));
    Background sender([&] { return result(sendfile(p.a, file, nullptr, file_size)); });
    REQUIRE(sender.blocked());
    Background reader([&] { return sleep_ms(300), take_pattern(p.b, file_size), 0; });
    REQUIRE_FALSE(sender.cancel());
    reader.get();
}

}  // namespace rs::test
