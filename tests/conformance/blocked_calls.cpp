// Calls that are blocked on a socket while another thread closes it, or hands it over.
#include <linux/seccomp.h>
#include <sys/resource.h>
#include <sys/sendfile.h>

#include <list>
#include <map>

#include "tests/support/test.hpp"

namespace rs::test {
namespace {

void fork_briefly() {
    REQUIRE(Child([] {}).wait() == 0);
}

void run_short() {
    set_limit(RLIMIT_NOFILE, 128);
    exhaust_descriptors();
}

const std::map<std::string, void (*)()> process_events{
    {"seteuid", [] { must(seteuid(geteuid()), "seteuid"); }},
    {"system", [] { REQUIRE(system("true") == 0); }},
    {"fork", fork_briefly},
    {"failed exec", [] { execl("/nonexistent", "none", nullptr); }},
    {"shortage", run_short},
    {"filter", [] { install_filter({SYS_acct}, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW); }},
    {"closefrom", [] { closefrom(100); }},
};

}  // namespace

TEST_CASE("blocked calls go on through what another thread does to the process", "[bystanders]") {
    const auto [name, event] = GENERATE(from_range(process_events));
    const std::string blocked = GENERATE("recv", "both");
    const bool closes = GENERATE(false, true);
    CAPTURE(name, blocked, closes);
    // Their signals restart a call, which then finds its descriptor closed.
    if (closes && (name == "seteuid" || name == "system")) return;
    const std::string bytes = long_pattern(blocked == "recv" ? 0 : 12 << 20);
    const Shared<long> written;
    const Gate happened;
    Remote remote([&, event = event](int fd) {
        std::list<Background> calls;
        calls.emplace_back([&] { return try_recv(fd); });
        // A signal may cut it short.
        if (blocked == "both")
            calls.emplace_back([&] { return *written = write(fd, bytes.data(), bytes.size()); });
        for (const Background& call : calls) REQUIRE(call.blocked());
        sleep_ms(20);
        if (closes) close(fd);
        event();
        happened.open();
        for (Background& call : calls) REQUIRE(call.get() > 0);
    });
    happened.wait();
    put(remote.fd, "x");
    const Ending ending = take_pattern_to_end(remote.fd);
    REQUIRE(remote.child.wait() == 0);
    REQUIRE(static_cast<long>(ending.offset) == *written);
    REQUIRE(ending.result == 0);
}

TEST_CASE("a long send goes on to its own peer when its number is closed and reused",
          "[bystanders][one-host]") {
    const std::string call = GENERATE("write", "sendfile", "sendmmsg");
    const Start start = GENERATE(Start::unpromoted, Start::leaves_lane);
    CAPTURE(call, start);
    constexpr long size = 16 << 20;
    const Fd file(must(memfd_create("file", 0), "memfd_create"));
    must(ftruncate(file, size), "ftruncate");
    std::string bytes(size, 0);
    iovec piece{bytes.data(), size / 256};
    std::vector<mmsghdr> messages(256, {message_of(&piece, 1), 0});
    for (int round = 0; round < 8; ++round) {
        Pair p(start);
        const Pair other(Start::unpromoted);
        Background sender([&, fd = +p.a] {
            if (call == "write") return result(write(fd, bytes.data(), size));
            if (call == "sendfile") {
                off_t offset = 0;
                return result(sendfile(fd, file, &offset, size));
            }
            return result(sendmmsg(fd, messages.data(), 256, 0)) * size / 256;
        });
        take(p.b, 1);
        must(dup2(other.a, p.a), "dup2");
        REQUIRE(take_to_end(p.b).size() == size - 1);
        REQUIRE(sender.get() == size);
        REQUIRE(try_recv(other.b, MSG_DONTWAIT) == -EAGAIN);
    }
}

}  // namespace rs::test
