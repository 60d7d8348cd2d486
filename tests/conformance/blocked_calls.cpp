// Calls that are blocked on a socket while another thread closes it, or hands it over.
#include <linux/seccomp.h>
#include <sys/resource.h>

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

}  // namespace rs::test
