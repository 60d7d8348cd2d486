// Copies, closes that the program does not spell "close", and uses that bypass the socket calls.
#include <aio.h>
#include <liburing.h>

#include <cstdio>
#include <list>

#include "tests/support/test.hpp"

extern "C" int __dprintf_chk(int, int, const char*, ...);

namespace rs::test {
namespace {

// The number must now be an ordinary descriptor.
void reuse_as_file(int number) {
    const Fd file = file_with("");
    const Fd reused(file == number ? dup(file) : fcntl(file, F_DUPFD, number));
    expect(write(number, "file", 4) == 4, "a write to the file");
    expect(lseek(file, 0, SEEK_CUR) == 4, "the file to have the bytes");
}

// Closes a connection in a child, which then stays alive: the EOF is not its exit's.
void closed_by(const std::function<void(int)>& close_it) {
    Remote remote([&](int fd) {
        put(fd, "last");
        close_it(fd);
        sleep_forever();
    });
    expect(take_to_end(remote.fd) == "last", "the last bytes, then EOF");
}

}  // namespace

TEST_CASE("every kind of copy works, and EOF follows the last close", "[descriptors][field]") {
    Pair p;
    set_limit(RLIMIT_NOFILE, 1024);
    std::list<Fd> copies;
    copies.emplace_back(dup(p.a));
    copies.emplace_back(dup2(p.a, 100));
    copies.emplace_back(dup3(p.a, 101, O_CLOEXEC));
    copies.emplace_back(fcntl(p.a, F_DUPFD, 200));
    copies.emplace_back(fcntl64(p.a, F_DUPFD_CLOEXEC, 300));
    copies.emplace_back(syscall(SYS_dup, +p.a));
    REQUIRE(dup2(p.a, p.a) == p.a);
    REQUIRE(result(dup3(p.a, p.a, 0)) == -EINVAL);
    REQUIRE(result(dup2(-1, p.a)) == -EBADF);
    p.a.close();
    const std::uint64_t before = kernel_received(p.b);
    for (; !copies.empty(); copies.pop_front()) {
        REQUIRE(talks(copies.front(), p.b));
        REQUIRE(events_now(p.b) == POLLOUT);
        if (lane_expected() && info(copies.front()).pauses == 0)
            REQUIRE(kernel_received(p.b) == before);
    }
    REQUIRE(try_recv(p.b) == 0);
}

TEST_CASE("dup2 over a connection closes it", "[descriptors]") {
    const Pair p;
    const Pair other;
    put(p.a, "last");
    REQUIRE(dup2(other.a, p.a) == p.a);
    REQUIRE(take_to_end(p.b) == "last");
    REQUIRE(talks(p.a, other.b));
    const Fd file = file_with("");
    REQUIRE(dup2(file, p.a) == p.a);
    REQUIRE(write(p.a, "file", 4) == 4);
    REQUIRE(lseek(file, 0, SEEK_CUR) == 4);
    REQUIRE(talks(other.a, other.b));
}

TEST_CASE("a closed number is dead, then ordinary", "[descriptors]") {
    Pair p;
    const int number = p.a;
    put(p.a, "unread");
    p.a.close();
    REQUIRE(try_send(number) == -EBADF);
    REQUIRE(result(close(number)) == -EBADF);
    reuse_as_file(number);
    REQUIRE(take_to_end(p.b) == "unread");
}

TEST_CASE("every way to close delivers the last bytes, then EOF", "[descriptors]") {
    REQUIRE_NOTHROW(closed_by([](int fd) { close_range(fd, fd, 0); }));
    REQUIRE_NOTHROW(closed_by([](int) { close_range(3, ~0U, 0); }));
    REQUIRE_NOTHROW(closed_by([](int) { closefrom(3); }));
    REQUIRE_NOTHROW(closed_by([](int fd) { syscall(SYS_close, fd); }));
    REQUIRE_NOTHROW(closed_by([](int) { syscall(SYS_close_range, 3, ~0U, 0); }));
    REQUIRE_NOTHROW(closed_by([](int) {
        for (const std::string& name : list_directory("/proc/self/fd")) {
            if (std::stoi(name) > 2) close(std::stoi(name));
        }
    }));
}

TEST_CASE("closing every other descriptor leaves a connection working", "[descriptors][field]") {
    Remote remote([](int fd) {
        close_range(3, fd - 1, 0);
        close_range(fd + 1, ~0U, 0);
        for (const std::string& name : list_directory("/proc/self/fd")) {
            if (std::stoi(name) > fd) close(std::stoi(name));
        }
        const Pair fresh;
        REQUIRE(talks(fresh.a, fresh.b));
        echo(fd);
    });
    REQUIRE(echoes(remote.fd));
    sleep_ms(glance_ms);
    REQUIRE(echoes(remote.fd));
    REQUIRE(on_path(remote.fd));
    remote.fd.close();
    REQUIRE(remote.child.wait() == 0);
}

TEST_CASE("CLOSE_RANGE_CLOEXEC closes nothing", "[descriptors]") {
    const Pair p;
    REQUIRE(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC) == 0);
    REQUIRE(fcntl(p.a, F_GETFD) == FD_CLOEXEC);
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("the program can dup2 onto any number that it has not opened", "[descriptors]") {
    const Fd file = file_with("");
    const auto before = list_directory("/proc/self/fd");
    const Pair p;
    long written = 0;
    for (const std::string& name : list_directory("/proc/self/fd")) {
        const int number = std::stoi(name);
        if (number == p.a || number == p.b || std::count(before.begin(), before.end(), name)) {
            continue;
        }
        const long copied = result(dup2(file, number));
        if (copied == -EBADF) continue;  // it lies beyond the program's limit
        REQUIRE(copied == number);
        written += write(number, "x", 1);
    }
    Background reader([&] { return try_recv(p.b); });
    REQUIRE(reader.blocked());
    put(p.a, "x");
    REQUIRE(reader.get() == 1);
    REQUIRE(lseek(file, 0, SEEK_END) == written);
}

TEST_CASE("new descriptors get the lowest free numbers", "[descriptors]") {
    const auto free_numbers = [] {
        std::vector<Fd> taken(40);
        for (Fd& fd : taken) fd = Fd(dup(STDOUT_FILENO));
        return std::vector<int>(taken.begin(), taken.end());
    };
    const Pair p(Start::unpromoted);
    const std::vector<int> before = free_numbers();
    promote(p.a, p.b);
    REQUIRE(quiet(p.b));
    REQUIRE(free_numbers() == before);
}

TEST_CASE("the program can open as many descriptors as its limit allows", "[descriptors]") {
    const rlimit limit{256, 256};
    if (GENERATE(false, true)) {
        REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    } else {
        set_limit(RLIMIT_NOFILE, limit.rlim_cur);
    }
    Child child([] {
        const Pair p(Start::unpromoted);
        const std::size_t before = exhaust_descriptors();
        for (int i = 0; i < 200 && !(on_path(p.a) && on_path(p.b)); ++i) {
            talks(p.a, p.b);
            sleep_ms(2);
        }
        REQUIRE(exhaust_descriptors() == before);
        REQUIRE(talks(p.a, p.b));
    });
    REQUIRE(child.wait() == 0);
}

TEST_CASE("stdio takes over in mid-stream, and fclose closes", "[descriptors][field]") {
    Pair p;
    put(p.a, "one\ntwo\n");
    REQUIRE(take(p.b, 4) == "one\n");
    put(p.b, "raw ");
    const int number = p.b.release();
    FILE* stream = fdopen(number, "r+");
    char line[8] = {};
    REQUIRE(std::fgets(line, sizeof line, stream) != nullptr);
    REQUIRE(std::string(line) == "two\n");
    std::fputs("stdio", stream);
    REQUIRE(std::fclose(stream) == 0);
    reuse_as_file(number);
    REQUIRE(take_to_end(p.a) == "raw stdio");
}

TEST_CASE("a socket under stdio stays correct however busy it gets", "[descriptors]") {
    Pair p(Start::unpromoted);
    FILE* stream = fdopen(dup(p.b), "w");
    for (int i = 0; i < 100; ++i) {
        REQUIRE(talks(p.a, p.b));
        std::fputs("line", stream);
        std::fflush(stream);
        REQUIRE(take(p.a, 4) == "line");
        sleep_ms(1);
    }
    std::fclose(stream);
}

TEST_CASE("dprintf keeps its place among writes", "[descriptors]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "a");
    REQUIRE(dprintf(p.a, "%d", 12) == 2);
    put(p.a, "b");
    REQUIRE(take(p.b, 4) == "a12b");
    put(p.b, "c");
    REQUIRE(__dprintf_chk(p.b, 1, "%s", "chk") == 3);
    REQUIRE(take(p.a, 4) == "cchk");
}

TEST_CASE("a connection becomes standard input and output", "[descriptors]") {
    Remote remote([](int fd) {
        put(fd, "raw ");
        await_queued(fd, 3);
        dup2(fd, STDIN_FILENO);
        dup2(fd, STDOUT_FILENO);
        char line[8] = {};
        std::printf("got %s", std::fgets(line, sizeof line, stdin));
    });
    put(remote.fd, "hi\n");
    REQUIRE(take_to_end(remote.fd) == "raw got hi\n");
}

TEST_CASE("syscall() sees the same stream", "[descriptors]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "a");
    REQUIRE(syscall(SYS_write, +p.a, "b", 1) == 1);
    REQUIRE(syscall(SYS_sendto, +p.a, "c", 1, 0, nullptr, 0) == 1);
    put(p.a, "d");
    pollfd entry{p.b, POLLIN, 0};
    REQUIRE(syscall(SYS_ppoll, &entry, 1, nullptr, nullptr, 8) == 1);
    char got[4] = {};
    REQUIRE(syscall(SYS_read, +p.b, got, 1) == 1);
    REQUIRE(syscall(SYS_recvfrom, +p.b, got + 1, 2, MSG_WAITALL, nullptr, nullptr) == 2);
    REQUIRE(got + take(p.b, 1) == "abcd");
}

TEST_CASE("syscall() is no cancellation point", "[descriptors]") {
    Pair p;
    std::atomic<int> calls_made = 0;
    Background cancelled([&] {
        pthread_cancel(pthread_self());
        pollfd entry{p.b, POLLIN, 0};
        char byte = 0;
        calls_made += syscall(SYS_write, +p.a, "ab", 2) == 2;
        calls_made += syscall(SYS_ppoll, &entry, 1, nullptr, nullptr, 8) == 1;
        calls_made += syscall(SYS_read, +p.b, &byte, 1) == 1;
        calls_made += syscall(SYS_close, p.a.release()) == 0;
        pthread_testcancel();
        return 0;
    });
    REQUIRE(cancelled.cancel());
    CHECK(calls_made == 4);
    CHECK(take_to_end(p.b) == "b");
}

TEST_CASE("ppoll and pselect6 by syscall() leave the time that remains", "[descriptors]") {
    const Pair p;
    const bool selects = GENERATE(false, true);
    const auto wait = [&](const timespec* timeout) {
        pollfd entry{p.b, POLLIN, 0};
        fd_set set{};
        FD_SET(p.b, &set);
        return selects ? syscall(SYS_pselect6, p.b + 1, &set, nullptr, nullptr, timeout, nullptr)
                       : syscall(SYS_ppoll, &entry, 1, timeout, nullptr, 8);
    };
    timespec timeout{0, 2'000'000};
    REQUIRE(wait(&timeout) == 0);
    REQUIRE((timeout.tv_sec == 0 && timeout.tv_nsec == 0));
    static constexpr timespec read_only{0, 1000};
    REQUIRE(wait(&read_only) == 0);
    put(p.a, "a");
    timeout = {1000, 0};
    REQUIRE(wait(&timeout) == 1);
    REQUIRE((timeout.tv_sec > 900 && timeout.tv_sec < 1000));
}

TEST_CASE("io_uring sees the same stream", "[descriptors]") {
    io_uring ring{};
    const bool ring_first = GENERATE(false, true);
    Child child([&] {
        const auto start = [&] {
            if (io_uring_queue_init(4, &ring, 0) != 0)
                skip("io_uring is switched off on this host");
        };
        const auto complete = [&] {
            io_uring_cqe* done = nullptr;
            io_uring_submit(&ring);
            while (io_uring_wait_cqe(&ring, &done) != 0) continue;
            const int outcome = done->res;
            io_uring_cqe_seen(&ring, done);
            return outcome;
        };
        if (ring_first) start();
        const Pair p(ring_first ? Start::unpromoted : Start::leaves_lane);
        for (int i = 0; i < 50; ++i) {
            talks(p.a, p.b);
            sleep_ms(1);
        }
        put(p.a, "ab");
        if (!ring_first) start();
        io_uring_prep_send(io_uring_get_sqe(&ring), p.a, "cd", 2, 0);
        REQUIRE(complete() == 2);
        char got[5] = {};
        io_uring_prep_recv(io_uring_get_sqe(&ring), p.b, got, 4, MSG_WAITALL);
        REQUIRE(complete() == 4);
        REQUIRE(std::string(got) == "abcd");
    });
    const int status = child.wait();
    if (status == 77) skip("io_uring is switched off on this host");
    REQUIRE(status == 0);
}

TEST_CASE("POSIX asynchronous I/O sees the same stream", "[descriptors]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "ab");
    char got[3] = {};
    aiocb request{};
    request.aio_fildes = p.b;
    request.aio_buf = got;
    request.aio_nbytes = 2;
    REQUIRE(aio_read(&request) == 0);
    REQUIRE(eventually([&] { return aio_error(&request) == 0; }));
    REQUIRE(std::string(got) == "ab");
}

TEST_CASE("threads that open and close connections leak no descriptor", "[descriptors][field]") {
    const auto churn = [] {
        for (int i = 0; i < 30; ++i) {
            const Pair p(i % 10 == 0 ? Start::on_lane : Start::unpromoted);
            expect(talks(p.a, p.b), "an exchange");
        }
        return 0;
    };
    const auto round = [&] {
        Background threads[] = {Background(churn), Background(churn), Background(churn)};
        for (Background& thread : threads) thread.get();
    };
    round();
    // Whatever the library holds for good, it holds by now; each thread may add a little.
    const std::size_t level = descriptor_count() + 8;
    round();
    round();
    REQUIRE(eventually([&] { return descriptor_count() <= level; }));
}

}  // namespace rs::test
