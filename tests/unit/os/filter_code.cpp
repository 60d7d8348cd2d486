// Our reading of a seccomp filter, against the kernel's.
#include "core/guest/filter_code.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <random>

#include "core/base/sys.hpp"
#include "tests/unit/catch.hpp"

namespace {

using namespace rs;
using Code = std::vector<sock_filter>;

sock_filter step(unsigned code, unsigned k = 0, unsigned if_true = 0, unsigned if_false = 0) {
    return {static_cast<std::uint16_t>(code), static_cast<std::uint8_t>(if_true),
            static_cast<std::uint8_t>(if_false), k};
}

// It allows every call but getppid.
Code random_filter(std::mt19937& random) {
    const auto pick = [&](std::initializer_list<unsigned> choices) {
        return choices.begin()[random() % choices.size()];
    };
    Code code{step(BPF_LD | BPF_ABS, offsetof(seccomp_data, nr)),
              step(BPF_JMP | BPF_JEQ, SYS_getppid, 1, 0),
              step(BPF_RET, SECCOMP_RET_ALLOW),
              step(BPF_ST, 0),
              step(BPF_ST, 1),
              step(BPF_MISC | BPF_TAX)};
    for (int i = 0; i < 12; ++i) {
        const unsigned source = pick({BPF_K, BPF_X});
        const unsigned small = 1 + random() % 31;
        const sock_filter choices[] = {
            step(BPF_LD | BPF_ABS, offsetof(seccomp_data, args) + random() % 4 * 4),
            step(pick({BPF_LD, BPF_LDX}) | pick({BPF_IMM, BPF_LEN}), small),
            step(pick({BPF_LD | BPF_MEM, BPF_LDX | BPF_MEM, BPF_ST, BPF_STX}), random() % 2),
            step(BPF_MISC | pick({BPF_TAX, BPF_TXA})),
            step(BPF_ALU | BPF_NEG),
            step(BPF_ALU | pick({BPF_LSH, BPF_RSH}), small),
            step(BPF_ALU | source | pick({BPF_ADD, BPF_SUB, BPF_MUL, BPF_DIV}), small),
            step(BPF_ALU | source | pick({BPF_AND, BPF_OR, BPF_XOR}), small),
            step(BPF_JMP | BPF_JA, 1),
            step(BPF_JMP | source | pick({BPF_JEQ, BPF_JGT, BPF_JGE, BPF_JSET}), small,
                 random() % 3, random() % 3)};
        code.push_back(choices[random() % std::size(choices)]);
    }
    code.push_back(step(BPF_JMP | BPF_JSET, 1 << random() % 4, 0, 1));
    code.push_back(step(BPF_RET, pick({SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP, 0x10000})));
    code.push_back(step(BPF_RET, pick({SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO | EPERM})));
    return code;
}

bool kernel_kills(Code code, const seccomp_data& call) {
    const sock_fprog program{static_cast<unsigned short>(code.size()), code.data()};
    const pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) _exit(1);
        sys::call(call.nr, call.args[0], call.args[1]);
        sys::call(SYS_exit_group, 0);
    }
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child);
    REQUIRE((status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGSYS)));
    return status != 0;
}

}  // namespace

TEST_CASE("a filter is read as the kernel reads it", "[os]") {
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    constexpr int filters = 300;
    int fatal = 0;
    for (int i = 0; i < filters; ++i) {
        CAPTURE(i);
        const Code code = random_filter(random);
        const seccomp_data call{SYS_getppid, 0, 0, {random() % 32, random() << 20}};
        const bool kills = kernel_kills(code, call);
        REQUIRE(guest::filter_kills(code, call) == kills);
        fatal += kills ? 1 : 0;
    }
    CHECK((fatal > filters / 5 && fatal < filters * 4 / 5));
}

TEST_CASE("a filter that the kernel will refuse is read within its bounds", "[os]") {
    const sock_filter kill = step(BPF_RET, SECCOMP_RET_KILL_PROCESS);
    CHECK_FALSE(guest::filter_kills(Code{}, {}));
    CHECK_FALSE(guest::filter_kills(Code{step(BPF_JMP | BPF_JA, ~0U), kill}, {}));
    CHECK_FALSE(guest::filter_kills(Code{step(BPF_LD | BPF_ABS, 64), kill}, {}));
}
