// Other libraries in the process, and the ways by which they reach libc without a plain call.
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <filesystem>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

template <typename T>
T* look_up(void* handle, const char* name) {
    void* found = dlsym(handle, name);
    expect(found != nullptr, name);
    return reinterpret_cast<T*>(found);
}

// Starts the case again with a module where a linked library would be: after everything preloaded.
void link_with(const std::string& module) {
    const char* preloaded = std::getenv("LD_PRELOAD");
    const std::string before = preloaded != nullptr ? preloaded : "";
    if (before.find(module) != std::string::npos) return;
    const auto path = std::filesystem::read_symlink("/proc/self/exe").replace_filename(module);
    restart_with({("LD_PRELOAD=" + before + " " + path.string()).c_str()});
}

}  // namespace

TEST_CASE("functions from a handle on libc use the lane", "[libraries]") {
    void* libc = dlopen("libc.so.6", RTLD_NOW);
    Pair p;
    put(p.a, "one,");
    REQUIRE(look_up<decltype(send)>(libc, "send")(p.a, "two,", 4, 0) == 4);
    REQUIRE(look_up<decltype(syscall)>(libc, "syscall")(SYS_write, +p.a, "three", 5) == 5);
    pollfd entry{p.b, POLLIN, 0};
    REQUIRE(look_up<decltype(poll)>(libc, "poll")(&entry, 1, patience_ms) == 1);
    char got[14] = {};
    REQUIRE(look_up<decltype(recv)>(libc, "recv")(p.b, got, 13, MSG_WAITALL) == 13);
    REQUIRE(std::string(got) == "one,two,three");
}

TEST_CASE("a library loaded with RTLD_DEEPBIND uses the lane", "[libraries]") {
    // $ORIGIN is the directory of dlopen's caller, which must be this program.
    void* module = dlopen("$ORIGIN/libdeep-bound.so", RTLD_NOW | RTLD_DEEPBIND);
    REQUIRE(module != nullptr);
    Pair p(Start::leaves_lane);
    const std::uint64_t before = kernel_received(p.b);
    put(p.a, "x");
    await_queued(p.b, 1);
    if (info(p.a).pauses == 0) REQUIRE((kernel_received(p.b) == before) == lane_expected());
    REQUIRE(look_up<int(int)>(module, "answer_and_close")(p.b.release()) == 0);
    REQUIRE(take_to_end(p.a) == "x");
}

TEST_CASE("a library with a libc of its own sees the same stream", "[libraries]") {
    Pair p(Start::leaves_lane);
    put(p.a, "x");
    await_queued(p.b, 1);
    void* module = dlmopen(LM_ID_NEWLM, "$ORIGIN/libdeep-bound.so", RTLD_NOW);
    REQUIRE(module != nullptr);
    REQUIRE(await(p.b, POLLIN) == POLLIN);
    REQUIRE(eventually([&] {
        return unseen_call(SYS_recvfrom, p.b, 0, 1, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT) == 1;
    }));
    REQUIRE(look_up<int(int)>(module, "answer_and_close")(p.b.release()) == 0);
    REQUIRE(take_to_end(p.a) == "x");
}

TEST_CASE("libc's own writers keep their place in the stream", "[libraries]") {
    Pair p(Start::leaves_lane);
    put(p.a, "<");
    std::size_t lines = 0;
    SECTION("backtrace_symbols_fd") {
        void* frames[2];
        lines = backtrace(frames, 2);
        backtrace_symbols_fd(frames, static_cast<int>(lines), p.a);
    }
    SECTION("eventfd_write") {
        lines = 1;
        REQUIRE(eventfd_write(p.a, '\n') == 0);
    }
    put(p.a, ">");
    p.a.close();
    const std::string got = take_to_end(p.b);
    REQUIRE((got.front() == '<' && got.back() == '>'));
    REQUIRE(static_cast<std::size_t>(std::ranges::count(got, '\n')) == lines);
}

TEST_CASE("a file that takes the number of a socket closed inline gets its own bytes",
          "[libraries]") {
    Pair p(Start::leaves_lane);
    std::vector<Fd> lower;
    while (lower.empty() || lower.back() < p.a) lower.emplace_back(must(dup(0), "dup"));
    const int number = p.a.release();
    REQUIRE(unseen_call(SYS_close, number) == 0);
    const Fd file = file_with("for the file");
    REQUIRE(+file == number);
    REQUIRE(read_file("/proc/self/fd/" + std::to_string(file)) == "for the file");
    REQUIRE(try_recv(p.b) <= 0);
}

TEST_CASE("a linked library that defines recv sees every one", "[libraries]") {
    link_with("libdefines-recv.so");
    const Pair p(Start::unpromoted);
    const long& calls = *look_up<long>(RTLD_DEFAULT, "neighbour_calls");
    const long before = calls;
    for (int i = 0; i < 100; ++i) {
        REQUIRE(try_send(p.a) == 1);
        REQUIRE(try_recv(p.b) == 1);
        sleep_ms(1);
    }
    REQUIRE(calls - before == 100);
}

TEST_CASE("a linked library that defines sigaction sees the program's handler", "[libraries]") {
    link_with("libdefines-sigaction.so");
    void (*const handler)(int) = [](int) {};
    set_handler(SIGUSR1, handler);
    REQUIRE(*look_up<void (*)(int)>(RTLD_DEFAULT, "neighbour_handler") == handler);
}

TEST_CASE("a linked library's fork handlers may use descriptors and join threads", "[libraries]") {
    link_with("libhandles-fork.so");
    const Pair p;
    static int socket_to_close;
    socket_to_close = p.a;
    *look_up<void (*)()>(RTLD_DEFAULT, "neighbour_before_fork") = [] {
        Background([] { return close(dup2(STDERR_FILENO, 200)); }).get();
    };
    *look_up<void (*)()>(RTLD_DEFAULT, "neighbour_in_child") = [] {
        close(socket_to_close);
        closefrom(dup2(STDERR_FILENO, 200));
    };
    REQUIRE(Child([] {}).wait() == 0);
    REQUIRE(talks(p.a, p.b));
}

TEST_CASE("an excluded program has its own handlers, and libc as it was", "[libraries]") {
    restart_with({"RS_VIA=none"});
    void (*const handler)(int) = [](int) {};
    set_handler(SIGUSR1, handler);
    void (*installed[4])(int) = {};  // the kernel's struct starts with the handler
    REQUIRE(unseen_call(SYS_rt_sigaction, SIGUSR1, 0, word(installed), 8) == 0);
    REQUIRE(installed[0] == handler);
    Dl_info place{};
    REQUIRE(dladdr(dlsym(dlopen("libc.so.6", RTLD_NOW), "send"), &place) != 0);
    REQUIRE(std::string_view(place.dli_fname).ends_with("libc.so.6"));
}

TEST_CASE("a linked library's look-up of the next write uses the lane", "[libraries]") {
    link_with("libfinds-next.so");
    const Pair p;
    const auto next_write = *look_up<decltype(&write)>(RTLD_DEFAULT, "neighbour_write");
    put(p.a, "<");
    REQUIRE(next_write(p.a, "-", 1) == 1);
    put(p.a, ">");
    REQUIRE(take(p.b, 3) == "<->");

    REQUIRE(dlopen("libnone.so", RTLD_NOW) == nullptr);
    REQUIRE((dlsym(RTLD_NEXT, "connect") != nullptr && dlerror() == nullptr));
}

TEST_CASE("a linked library may make one of libc's functions out of another", "[libraries]") {
    link_with("libmakes-calls.so");
    const Listener listener;
    const Fd client = dial(listener.address);
    const Fd server(must(accept4(listener.fd, nullptr, nullptr, SOCK_CLOEXEC), "accept4"));
    promote(client, server);
    const Fd copy(must(dup2(client, 200), "dup2"));
    promote(copy, server);
}

TEST_CASE("a linked library that defines close finds the unread bytes", "[libraries]") {
    link_with("libdefines-close.so");
    Pair p(Start::unpromoted);
    for (int i = 0; i < 100; ++i, sleep_ms(1)) REQUIRE(talks(p.a, p.b));
    put(p.a, "unread");
    await_queued(p.b, 6);
    p.b.close();
    REQUIRE(try_recv(p.a) == 0);
}

TEST_CASE("glibc's other names for its functions mean the same", "[libraries]") {
    Pair p(Start::leaves_lane);
    REQUIRE(look_up<decltype(write)>(RTLD_DEFAULT, "__write")(p.a, "ab", 2) == 2);
    pollfd entry{p.b, POLLIN, 0};
    REQUIRE(look_up<decltype(poll)>(RTLD_DEFAULT, "__poll")(&entry, 1, patience_ms) == 1);
    fd_set readable{};
    FD_SET(p.b, &readable);
    timeval at_once{};
    REQUIRE(look_up<decltype(select)>(RTLD_DEFAULT, "__select")(p.b + 1, &readable, nullptr,
                                                                nullptr, &at_once) == 1);
    REQUIRE(look_up<decltype(fcntl)>(RTLD_DEFAULT, "__fcntl")(p.b, F_SETFL, O_NONBLOCK) == 0);
    char got[4] = {};
    REQUIRE(look_up<decltype(read)>(RTLD_DEFAULT, "__read")(p.b, got, 3) == 2);
    REQUIRE(try_recv(p.b) == -EAGAIN);
    REQUIRE(on_path(p.b));
    SECTION("fdopen") {
        put(p.a, "<");
        FILE* stream = look_up<decltype(fdopen)>(RTLD_DEFAULT, "_IO_fdopen")(p.a.release(), "w");
        REQUIRE((std::fputs(">", stream) >= 0 && std::fclose(stream) == 0));
        set_nonblocking(p.b, false);
        REQUIRE(take_to_end(p.b) == "<>");
    }
    SECTION("dup2") {
        const Pipe pipe;
        REQUIRE(look_up<decltype(dup2)>(RTLD_DEFAULT, "__dup2")(pipe.in, p.a) == p.a);
        REQUIRE(write(p.a, "x", 1) == 1);
        REQUIRE(ioctl_value(pipe.out, FIONREAD) == 1);
    }
}

TEST_CASE("a handle on liburing gives the functions that a linked program gets", "[libraries]") {
    void* liburing = dlopen("liburing.so.2", RTLD_NOW);
    REQUIRE(dlsym(liburing, "io_uring_submit") == dlsym(RTLD_DEFAULT, "io_uring_submit"));
    REQUIRE(dlsym(dlopen("libm.so.6", RTLD_NOW), "io_uring_submit") == nullptr);
}

TEST_CASE("a library that follows the program's locks meets no thread of ours", "[libraries]") {
    link_with("libfollows-locks.so");
    const Pair p(Start::unpromoted);
    for (int i = 0; i < 300; ++i) REQUIRE(talks(p.a, p.b));
    REQUIRE(thread_count() == 1);
}

TEST_CASE("a socket that takes the number of a FILE gets that FILE's bytes", "[libraries]") {
    const Listener listener;
    const int number = must(open("/dev/null", O_WRONLY), "open");
    FILE* stream = fdopen(number, "w");
    if (GENERATE(false, true)) {
        must(dup2(dial(listener.address), number), "dup2");
    } else {
        close(number);
        REQUIRE(tcp_socket().release() == number);
        must(connect(number, listener.address.get(), listener.address.length), "connect");
    }
    const Fd server = listener.accept();
    for (int i = 0; i < 100; ++i) {
        put(number, "<");
        REQUIRE((std::fputs("-", stream) >= 0 && std::fflush(stream) == 0));
        REQUIRE(take(server, 2) == "<-");
        put(server, ">");
        REQUIRE(take(number, 1) == ">");
        sleep_ms(1);
    }
    std::fclose(stream);
    const Pair next;
    REQUIRE(talks(next.a, next.b));
}

}  // namespace rs::test
