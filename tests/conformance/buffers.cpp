// Buffers that cannot be read or written, and the program's own faults beside them.
#include <sys/sendfile.h>
#include <sys/uio.h>

#include <cfenv>
#include <csetjmp>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

constexpr std::size_t large = 256 << 10;

char* map(std::size_t size, int protection, int fd = -1) {
    void* memory =
        mmap(nullptr, size, protection, fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
    expect(memory != MAP_FAILED, "a mapping");
    return static_cast<char*>(memory);
}

void crash() {
    *static_cast<volatile char*>(map(1, PROT_NONE)) = 1;
}

}  // namespace

TEST_CASE("a bad buffer gives EFAULT, and the stream goes on", "[buffers]") {
    const Pair p;
    SECTION("with no handler") {}
    SECTION("with one, which does not run") {
        for (const int number : {SIGSEGV, SIGBUS}) signal(number, [](int) { _exit(1); });
    }
    REQUIRE(std::fesetround(FE_UPWARD) == 0);
    char* const forbidden = map(large, PROT_NONE);
    char* const past_end_of_file = map(large, PROT_READ | PROT_WRITE, file_with(""));
    char* const wild = reinterpret_cast<char*>(0xdeadbeefdeadbeef);
    for (char* buffer : {forbidden, past_end_of_file, wild}) {
        for (const std::size_t size : {std::size_t{1}, std::size_t{5000}, large}) {
            REQUIRE(result(send(p.a, buffer, size, 0)) == -EFAULT);
            put(p.a, "good");
            await_queued(p.b, 4);
            REQUIRE(result(ioctl(p.b, FIONREAD, buffer)) == -EFAULT);
            REQUIRE(result(recv(p.b, buffer, size, 0)) == -EFAULT);
            REQUIRE(take(p.b, 4) == "good");
        }
    }
    REQUIRE(std::fegetround() == FE_UPWARD);
}

TEST_CASE("a bad iovec or message header gives EFAULT", "[buffers]") {
    const Pair p(GENERATE(Start::unpromoted, Start::on_lane));
    const UnixPair local;
    char byte = 'x';
    iovec piece{&byte, 1};
    for (void* bad : {static_cast<void*>(map(1, PROT_NONE)), reinterpret_cast<void*>(8),
                      reinterpret_cast<void*>(0xdeadbeefdeadbee0)}) {
        for (const int fd : {int{p.a}, int{local.a}}) {
            auto* pieces = static_cast<iovec*>(bad);
            msghdr with_bad_pieces = message_of(pieces, 2);
            REQUIRE(result(writev(fd, pieces, 2)) == -EFAULT);
            REQUIRE(result(readv(fd, pieces, 2)) == -EFAULT);
            for (msghdr* message : {static_cast<msghdr*>(bad), &with_bad_pieces}) {
                REQUIRE(result(sendmsg(fd, message, 0)) == -EFAULT);
                REQUIRE(result(recvmsg(fd, message, 0)) == -EFAULT);
            }
            REQUIRE(result(sendmmsg(fd, static_cast<mmsghdr*>(bad), 2, 0)) == -EFAULT);
            REQUIRE(result(recvmmsg(fd, static_cast<mmsghdr*>(bad), 2, 0, nullptr)) == -EFAULT);
            const msghdr with_bad_control{nullptr, 0, &piece, 1, bad, 64, 0};
            REQUIRE(result(sendmsg(fd, &with_bad_control, 0)) == -EFAULT);
            mmsghdr batch[] = {{message_of(&piece, 1), 0}, {with_bad_pieces, 0}};
            REQUIRE(sendmmsg(fd, batch, 2, 0) == 1);
        }
        REQUIRE(take(p.b, 1) == "x");
    }
    REQUIRE(quiet(p.b));
}

TEST_CASE("a length or count that the kernel refuses moves nothing", "[buffers]") {
    const Pair p(GENERATE(Start::unpromoted, Start::on_lane));
    put(p.a, "kept");
    await_queued(p.b, 4);
    // As when a failed call's result is passed on.
    const volatile std::size_t failed = SIZE_MAX;
    char* bytes = map(large, PROT_READ | PROT_WRITE);
    REQUIRE(result(write(p.b, bytes, failed)) == -EFAULT);
    REQUIRE(result(read(p.b, bytes, failed)) == -EFAULT);
    const iovec pieces[] = {{bytes, failed / 4}, {bytes, failed / 4}};
    REQUIRE(result(writev(p.b, pieces, 2)) == -EFAULT);
    REQUIRE(result(readv(p.b, pieces, 2)) == -EFAULT);
    const Fd file(open("/proc/self/exe", O_RDONLY | O_CLOEXEC));
    REQUIRE(result(sendfile(p.b, file, nullptr, failed)) == -EINVAL);
    const auto* name = reinterpret_cast<const sockaddr*>(bytes);
    REQUIRE(result(sendto(p.b, bytes, 1, 0, name, failed)) == -EINVAL);
    iovec piece{bytes, 1};
    msghdr named{bytes, static_cast<socklen_t>(failed), &piece, 1, nullptr, 0, 0};
    REQUIRE(result(sendmsg(p.b, &named, 0)) == -EINVAL);
    REQUIRE(result(recvmsg(p.b, &named, 0)) == -EINVAL);

    pollfd request{p.b, POLLIN, 0};
    REQUIRE(result(poll(&request, failed, 0)) == -EINVAL);
    REQUIRE(result(poll(&request, failed >> 33, 0)) == -EINVAL);
    const Epoll set;
    set.add(p.b, EPOLLIN);
    REQUIRE(result(epoll_wait(set.fd, reinterpret_cast<epoll_event*>(bytes), failed >> 33, 0)) ==
            -EINVAL);
    REQUIRE(quiet(p.a));
    REQUIRE(take(p.b, 4) == "kept");
}

TEST_CASE("a bad array gives EFAULT, and the epoll set goes on", "[buffers]") {
    const Pair p;
    const Epoll set;
    set.add(p.b, EPOLLIN);
    put(p.a, "x");
    REQUIRE(set.wait_for(p.b) == EPOLLIN);
    for (char* bad : {map(1, PROT_NONE), map(1, PROT_READ), static_cast<char*>(nullptr)}) {
        REQUIRE(result(epoll_wait(set.fd, reinterpret_cast<epoll_event*>(bad), 1, patience_ms)) ==
                -EFAULT);
        REQUIRE(set.wait_for(p.b) == EPOLLIN);
    }
    REQUIRE(take(p.b, 1) == "x");
}

TEST_CASE("a call whose buffer turns bad counts exactly what it moved", "[buffers]") {
    const Pair p(Start::leaves_lane);
    for (const std::size_t good : {std::size_t{100}, std::size_t{70'000}}) {
        std::string bytes(pattern(0, good));
        iovec pieces[] = {{bytes.data(), good}, {map(large, PROT_NONE), large}};
        Background writer([&] {
            const long sent = result(writev(p.a, pieces, 2));
            expect(sent == -EFAULT || sent > 0, "EFAULT or a count");
            const std::size_t done = std::max(sent, 0L);
            put(p.a, pattern(done, good + 1000 - done));
            return 0;
        });
        await(p.b, POLLIN);
        std::string got(good, 0);
        iovec room[] = {{got.data(), good}, pieces[1]};
        const long received = result(readv(p.b, room, 2));
        REQUIRE((received == -EFAULT || received > 0));
        got.resize(std::max(received, 0L));
        got += take(p.b, good + 1000 - got.size());
        verify(0, got);
        REQUIRE(writer.get() == 0);
    }
    REQUIRE(quiet(p.b));
}

TEST_CASE("the program's own faults are its own", "[buffers][one-host]") {
    set_limit(RLIMIT_CORE, 0);
    const Pair p;
    struct sigaction action {};
    REQUIRE((sigaction(SIGSEGV, nullptr, &action) == 0 && action.sa_handler == SIG_DFL));
    REQUIRE(Child(crash).wait() == -SIGSEGV);
    REQUIRE(Child([] { raise(SIGBUS); }).wait() == -SIGBUS);
    static sigjmp_buf landing;
    REQUIRE(signal(SIGSEGV, [](int) { siglongjmp(landing, 1); }) == SIG_DFL);
    if (sigsetjmp(landing, 1) == 0) {
        crash();
        FAIL("no fault");
    }
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("a crash handler can exit from a fault inside a call", "[buffers][one-host]") {
    Remote remote([](int fd) {
        set_handler(SIGSEGV, [](int) { _exit(0); });
        put(fd, "last");
        // Unlike a bad buffer, a bad address for the result is not caught.
        REQUIRE(result(getsockopt(fd, SOL_SOCKET, SO_LINGER, map(1, PROT_NONE),
                                  reinterpret_cast<socklen_t*>(map(1, PROT_NONE)))) == -EFAULT);
    });
    REQUIRE(take_to_end(remote.fd) == "last");
    REQUIRE(remote.child.wait() == 0);
}

}  // namespace rs::test
