// The calls that move bytes, with their flags and their errors.
#include <sys/sendfile.h>
#include <sys/uio.h>

#include <climits>

#include "tests/support/test.hpp"

// What _FORTIFY_SOURCE makes of read, recv and recvfrom.
extern "C" ssize_t __read_chk(int, void*, size_t, size_t);
extern "C" ssize_t __recv_chk(int, void*, size_t, size_t, int);
extern "C" ssize_t __recvfrom_chk(int, void*, size_t, size_t, int, sockaddr*, socklen_t*);

namespace rs::test {

TEST_CASE("every sending call delivers its bytes in order", "[transfer]") {
    const Pair p;
    char text[] = "abcd";
    iovec pieces[] = {{text, 1}, {nullptr, 0}, {text + 1, 3}};
    mmsghdr batch[] = {{message_of(pieces, 3), 0}, {message_of(pieces, 1), 0}};
    REQUIRE(write(p.a, "1", 1) == 1);
    REQUIRE(send(p.a, "2", 1, 0) == 1);
    REQUIRE(sendto(p.a, "3", 1, 0, nullptr, 0) == 1);
    REQUIRE(writev(p.a, pieces, 3) == 4);
    REQUIRE(sendmsg(p.a, &batch[0].msg_hdr, 0) == 4);
    REQUIRE(sendmmsg(p.a, batch, 2, 0) == 2);
    REQUIRE(batch[0].msg_len == 4);
    REQUIRE(batch[1].msg_len == 1);
    REQUIRE(pwritev2(p.a, pieces, 3, -1, 0) == 4);
    REQUIRE(pwritev64v2(p.a, pieces, 1, -1, 0) == 1);
    REQUIRE(take(p.b, 21) == "123abcdabcdabcdaabcda");
}

TEST_CASE("every receiving call takes the next bytes", "[transfer]") {
    const Pair p;
    put(p.a, "abcdefghijklmnopq");
    await_queued(p.b, 17);
    char got[18] = {};
    REQUIRE(read(p.b, got, 1) == 1);
    REQUIRE(recv(p.b, got + 1, 1, 0) == 1);
    REQUIRE(recvfrom(p.b, got + 2, 1, 0, nullptr, nullptr) == 1);
    REQUIRE(__read_chk(p.b, got + 3, 1, 1) == 1);
    REQUIRE(__recv_chk(p.b, got + 4, 1, 1, 0) == 1);
    REQUIRE(__recvfrom_chk(p.b, got + 5, 1, 1, 0, nullptr, nullptr) == 1);
    iovec pieces[] = {{got + 6, 1},  {nullptr, 0},  {got + 7, 1},  {got + 8, 2},
                      {got + 10, 2}, {got + 12, 2}, {got + 14, 2}, {got + 16, 2}};
    REQUIRE(readv(p.b, pieces, 3) == 2);
    msghdr message = message_of(pieces + 3, 1);
    REQUIRE(recvmsg(p.b, &message, 0) == 2);
    REQUIRE(preadv2(p.b, pieces + 4, 1, -1, 0) == 2);
    mmsghdr batch[] = {{message_of(pieces + 5, 1), 0},
                       {message_of(pieces + 6, 1), 0},
                       {message_of(pieces + 7, 1), 0},
                       {message_of(pieces, 1), 0}};
    REQUIRE(recvmmsg(p.b, batch, 4, MSG_WAITFORONE, nullptr) == 3);
    REQUIRE(batch[2].msg_len == 1);
    REQUIRE(std::string(got) == "abcdefghijklmnopq");
}

TEST_CASE("a receive names no source and brings no ancillary data", "[transfer]") {
    const Pair p;
    put(p.a, "ab");
    char byte = 0;
    Address source;
    REQUIRE(recvfrom(p.b, &byte, 1, 0, source.get(), &source.length) == 1);
    REQUIRE(source.length == 0);

    char control[64];
    iovec piece{&byte, 1};
    msghdr message{&source.storage, sizeof source.storage, &piece, 1, control, sizeof control, -1};
    REQUIRE(recvmsg(p.b, &message, 0) == 1);
    REQUIRE(message.msg_namelen == 0);
    REQUIRE(message.msg_controllen == 0);
    REQUIRE(message.msg_flags == 0);
}

TEST_CASE("sendto ignores the address on a connection", "[transfer]") {
    const Pair p;
    const Address own = Address::local(p.a);
    REQUIRE(sendto(p.a, "x", 1, 0, own.get(), own.length) == 1);
    REQUIRE(take(p.b, 1) == "x");
}

TEST_CASE("calls of no length do nothing", "[transfer]") {
    const Pair p;
    char byte = 0;
    REQUIRE(send(p.a, "", 0, 0) == 0);
    REQUIRE(write(p.a, "", 0) == 0);
    REQUIRE(writev(p.a, nullptr, 0) == 0);
    REQUIRE(quiet(p.b));
    REQUIRE(read(p.b, &byte, 0) == 0);
    REQUIRE(readv(p.b, nullptr, 0) == 0);
    REQUIRE(result(recv(p.b, &byte, 0, MSG_DONTWAIT)) == -EAGAIN);
    put(p.a, "x");
    await(p.b, POLLIN);
    REQUIRE(recv(p.b, &byte, 0, 0) == 0);
    REQUIRE(take(p.b, 1) == "x");
}

TEST_CASE("bad vectors are refused and move nothing", "[transfer]") {
    const Pair p;
    char byte = 'x';
    std::vector<iovec> many(IOV_MAX + 1, {&byte, 1});
    msghdr message = message_of(many.data(), many.size());
    REQUIRE(result(writev(p.a, many.data(), IOV_MAX + 1)) == -EINVAL);
    REQUIRE(result(readv(p.a, many.data(), IOV_MAX + 1)) == -EINVAL);
    REQUIRE(result(sendmsg(p.a, &message, 0)) == -EMSGSIZE);
    REQUIRE(result(recvmsg(p.a, &message, 0)) == -EMSGSIZE);
    const iovec huge{&byte, SIZE_MAX};
    REQUIRE(result(writev(p.a, &huge, 1)) == -EINVAL);
    REQUIRE(quiet(p.b));
    REQUIRE(writev(p.a, many.data(), IOV_MAX) == IOV_MAX);
    REQUIRE(take(p.b, IOV_MAX) == std::string(IOV_MAX, 'x'));
}

TEST_CASE("a null buffer is EFAULT and loses nothing", "[transfer]") {
    const Pair p(Start::leaves_lane);
    void* volatile nowhere = nullptr;
    REQUIRE(result(send(p.a, nowhere, 4, 0)) == -EFAULT);
    put(p.a, "kept");
    await_queued(p.b, 4);
    REQUIRE(result(recv(p.b, nowhere, 4, 0)) == -EFAULT);
    REQUIRE(take(p.b, 4) == "kept");
}

TEST_CASE("a socket cannot seek", "[transfer]") {
    const Pair p;
    char byte = 0;
    const iovec piece{&byte, 1};
    REQUIRE(result(lseek(p.a, 0, SEEK_SET)) == -ESPIPE);
    REQUIRE(result(pread(p.a, &byte, 1, 0)) == -ESPIPE);
    REQUIRE(result(pwritev2(p.a, &piece, 1, 0, 0)) == -ESPIPE);
    REQUIRE(result(preadv2(p.a, &piece, 1, -1, RWF_NOWAIT)) == -EAGAIN);
}

TEST_CASE("a call that succeeds leaves errno alone", "[transfer]") {
    const Pair p;
    Background reader([&] {
        char byte = 0;
        errno = EDOM;
        return recv(p.b, &byte, 1, 0) == 1 ? errno : -1;
    });
    REQUIRE(reader.blocked());
    errno = EDOM;
    const int after = send(p.a, "x", 1, 0) == 1 ? errno : -1;
    REQUIRE(after == EDOM);
    REQUIRE(reader.get() == EDOM);
}

TEST_CASE("MSG_PEEK leaves the bytes, and sees across writes", "[transfer]") {
    const Pair p;
    put(p.a, "abc");
    put(p.a, "def");
    await_queued(p.b, 6);
    char got[8] = {};
    REQUIRE(recv(p.b, got, 7, MSG_PEEK) == 6);
    REQUIRE(std::string(got) == "abcdef");
    REQUIRE(take(p.b, 2) == "ab");
    REQUIRE(recv(p.b, got, 7, MSG_PEEK) == 4);
    REQUIRE(take(p.b, 4) == "cdef");
    REQUIRE(try_recv(p.b, MSG_PEEK | MSG_DONTWAIT) == -EAGAIN);
}

TEST_CASE("MSG_WAITALL waits for the rest, also when peeking", "[transfer]") {
    const Pair p;
    for (const int flags : {MSG_WAITALL | MSG_PEEK, +MSG_WAITALL}) {
        char got[7] = {};
        put(p.a, "abc");
        Background reader([&] { return recv(p.b, got, 6, flags); });
        REQUIRE(reader.blocked());
        put(p.a, "def");
        REQUIRE(reader.get() == 6);
        REQUIRE(std::string(got) == "abcdef");
        if ((flags & MSG_PEEK) != 0) REQUIRE(take(p.b, 6) == "abcdef");
    }
}

TEST_CASE("MSG_WAITALL returns a part when it may not wait, or at EOF", "[transfer]") {
    const Pair p;
    put(p.a, "abc");
    await_queued(p.b, 3);
    REQUIRE(try_recv(p.b, MSG_WAITALL | MSG_DONTWAIT) == 3);
    Background reader([&] { return try_recv(p.b, MSG_WAITALL); });
    put(p.a, "de");
    REQUIRE(reader.blocked());
    REQUIRE(shutdown(p.a, SHUT_WR) == 0);
    REQUIRE(reader.get() == 2);
}

TEST_CASE("MSG_TRUNC discards", "[transfer]") {
    const Pair p;
    put(p.a, "abcdef");
    await_queued(p.b, 6);
    char got[] = "--";
    REQUIRE(recv(p.b, got, 2, MSG_TRUNC) == 2);
    REQUIRE(std::string(got) == "--");
    REQUIRE(recv(p.b, nullptr, 100, MSG_TRUNC | MSG_PEEK) == 4);
    REQUIRE(recv(p.b, nullptr, 2, MSG_TRUNC) == 2);
    REQUIRE(take(p.b, 2) == "ef");
}

TEST_CASE("hints do not hold bytes back for good", "[transfer]") {
    const Pair p;
    for (const int flags : {MSG_MORE, MSG_EOR, MSG_DONTROUTE, MSG_CONFIRM}) {
        REQUIRE(try_send(p.a, flags) == 1);
        REQUIRE(take(p.b, 1) == "x");
    }
    set_option(p.a, IPPROTO_TCP, TCP_CORK, 1);
    put(p.a, "corked");
    set_option(p.a, IPPROTO_TCP, TCP_CORK, 0);
    REQUIRE(take(p.b, 6) == "corked");
}

TEST_CASE("the error queue and urgent data are empty until used", "[transfer]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "x");
    await(p.b, POLLIN);
    REQUIRE(try_recv(p.b, MSG_ERRQUEUE) == -EAGAIN);
    REQUIRE(try_recv(p.b, MSG_OOB) == -EINVAL);
    REQUIRE(take(p.b, 1) == "x");
}

TEST_CASE("urgent data keeps its mark", "[transfer]") {
    const Pair p(Start::leaves_lane);
    put(p.a, "before");
    REQUIRE(send(p.a, "!", 1, MSG_OOB) == 1);
    put(p.a, "after");
    REQUIRE(await(p.b, POLLPRI) == POLLPRI);
    char urgent = 0;
    REQUIRE(recv(p.b, &urgent, 1, MSG_OOB) == 1);
    REQUIRE(urgent == '!');
    REQUIRE(sockatmark(p.b) == 0);
    REQUIRE(take(p.b, 6) == "before");
    REQUIRE(sockatmark(p.b) == 1);
    REQUIRE(take(p.b, 5) == "after");
}

TEST_CASE("SO_OOBINLINE puts urgent data in the stream", "[transfer]") {
    const Pair p(Start::leaves_lane);
    set_option(p.b, SOL_SOCKET, SO_OOBINLINE, 1);
    put(p.a, "ab");
    REQUIRE(send(p.a, "c!", 2, MSG_OOB) == 2);
    put(p.a, "d");
    REQUIRE(take(p.b, 5) == "abc!d");
}

TEST_CASE("MSG_ZEROCOPY delivers, and reports completion", "[transfer]") {
    const Pair p(Start::leaves_lane);
    set_option(p.a, SOL_SOCKET, SO_ZEROCOPY, 1);
    put(p.a, "a");
    REQUIRE(try_send(p.a, MSG_ZEROCOPY) == 1);
    REQUIRE(take(p.b, 2) == "ax");
    REQUIRE(await(p.a, 0) == POLLERR);
    REQUIRE(try_recv(p.a, MSG_ERRQUEUE) == 0);
}

TEST_CASE("sendfile sends a range, and keeps offsets as the kernel does", "[transfer]") {
    const Pair p;
    const Fd file = file_with(pattern(0, 30'000));
    off_t offset = 100;
    REQUIRE(sendfile(p.a, file, &offset, 10'000) == 10'000);
    REQUIRE(offset == 10'100);
    REQUIRE(lseek(file, 0, SEEK_CUR) == 0);
    take_pattern(p.b, 10'000, 100);
    REQUIRE(sendfile64(p.a, file, nullptr, 50'000) == 30'000);
    REQUIRE(lseek(file, 0, SEEK_CUR) == 30'000);
    take_pattern(p.b, 30'000);
    REQUIRE(sendfile(p.a, file, nullptr, 1) == 0);
    REQUIRE(result(sendfile(p.a, -1, nullptr, 1)) == -EBADF);
    offset = -1;
    REQUIRE(result(sendfile(p.a, file, &offset, 1)) == -EINVAL);
}

TEST_CASE("a short sendfile consumes only what it sent", "[transfer]") {
    const Pair p;
    constexpr long size = 24 << 20;
    const Fd file = file_with(long_pattern(size));
    set_nonblocking(p.a);
    long total = 0;
    long sent = 0;
    while ((sent = result(sendfile(p.a, file, nullptr, size))) > 0) total += sent;
    REQUIRE(sent == -EAGAIN);
    REQUIRE(lseek(file, 0, SEEK_CUR) == total);
    take_pattern(p.b, total);
}

TEST_CASE("one blocking send of 64 MiB waits for a late reader", "[transfer][field]") {
    const Pair p;
    const std::string bytes = long_pattern(64 << 20);
    Background writer([&] { return result(send(p.a, bytes.data(), bytes.size(), 0)); });
    REQUIRE(writer.blocked());
    take_pattern(p.b, bytes.size());
    REQUIRE(writer.get() == std::ssize(bytes));
}

TEST_CASE("a full socket refuses, then takes more once it is read", "[transfer]") {
    const Pair p;
    const std::size_t held = fill(p.a);
    REQUIRE(events_now(p.a) == 0);
    put(p.b, "the other way is free");
    REQUIRE(take(p.a, 21) == "the other way is free");
    take_pattern(p.b, held);
    REQUIRE(await(p.a, POLLOUT) == POLLOUT);
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("both ends can write 1 MiB before either reads", "[transfer]") {
    const Pair p;
    put_pattern(p.a, 1 << 20);
    put_pattern(p.b, 1 << 20, 7);
    take_pattern(p.b, 1 << 20);
    take_pattern(p.a, 1 << 20, 7);
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("20000 one-byte writes fit before the peer reads", "[transfer]") {
    const Pair p;
    for (int i = 0; i < 20'000; ++i) put(p.a, pattern(i, 1));
    await_queued(p.b, 20'000);
    take_pattern(p.b, 20'000);
    REQUIRE(quiet(p.b));
}

TEST_CASE("small writes from several threads all arrive whole", "[transfer]") {
    const Pair p;
    constexpr int records = 500;
    const auto write_records = [&](char letter) {
        for (int i = 0; i < records; ++i) put(p.a, std::string(16, letter));
        return 0;
    };
    Background first([&] { return write_records('a'); });
    Background second([&] { return write_records('b'); });
    int from_first = 0;
    for (int i = 0; i < 2 * records; ++i) {
        const std::string record = take(p.b, 16);
        REQUIRE(record == std::string(16, record[0]));
        from_first += record[0] == 'a' ? 1 : 0;
    }
    REQUIRE(first.get() + second.get() == 0);
    REQUIRE(from_first == records);
}

}  // namespace rs::test
