// The main of every black-box suite. Each case runs in a process of its own, so it may change that
// process as it likes, and one that hangs or crashes is named and costs only itself.
//
// Arguments select cases as Catch2's do. RSTEST_JOBS cases run at once, each for at most
// RSTEST_TIMEOUT seconds. With RSTEST_DIRECT=1 the selection runs in this process, for a debugger.
#if RS_CATCH2_V3
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_case_info.hpp>
#include <catch2/internal/catch_test_case_registry_impl.hpp>
#else
#define CATCH_CONFIG_RUNNER
#define CATCH_CONFIG_NO_POSIX_SIGNALS
#include <catch2/catch.hpp>
#endif

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <list>

#include "tests/support/process.hpp"

namespace rs::test {
namespace {

struct Run {
    std::string name;
    Fd output = file_with("");
    std::int64_t started = now_ms();
    pid_t pid = 0;
};

struct Tally {
    int passed = 0;
    int skipped = 0;
    int failed = 0;
};

std::string escaped(const std::string& name) {
    std::string text;
    for (const char letter : name) {
        if (std::strchr(",[]\\\"~", letter) != nullptr) text += '\\';
        text += letter;
    }
    return text;
}

Run start(const char* program, const std::string& name) {
    Run run{name};
    std::fflush(stdout);
    run.pid = must(fork(), "fork");
    if (run.pid != 0) return run;
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(run.output, STDOUT_FILENO);
    dup2(run.output, STDERR_FILENO);
    setenv("RSTEST_DIRECT", "1", 1);
    execl("/proc/self/exe", program, escaped(name).c_str(), nullptr);
    _exit(127);
}

// Returns false if the case is still running and has time left.
bool finish(const Run& run, Tally& tally) {
    const std::int64_t took = now_ms() - run.started;
    siginfo_t end{};
    waitid(P_PID, run.pid, &end, WEXITED | WNOHANG | WNOWAIT);
    const bool ended = end.si_pid != 0;
    if (!ended && took < static_cast<std::int64_t>(setting("RSTEST_TIMEOUT", 90)) * 1000) {
        return false;
    }
    kill(-run.pid, SIGKILL);  // its process group: whatever it left running
    waitpid(run.pid, nullptr, 0);

    const std::string output = read_file("/proc/self/fd/" + std::to_string(run.output));
    const int status = end.si_code == CLD_EXITED ? end.si_status : -1;
    if (status == 0) {
        ++tally.passed;
        std::printf("ok    %s (%lld ms)\n", run.name.c_str(), static_cast<long long>(took));
        if (setting("RSTEST_VERBOSE", 0) != 0) std::printf("%s", output.c_str());
    } else if (status == 77) {
        ++tally.skipped;
        std::printf("skip  %s: %s", run.name.c_str(),
                    &output[output.rfind('\n', output.size() - 2) + 1]);
    } else {
        ++tally.failed;
        const char* how = !ended ? "timed out" : status < 0 ? strsignal(end.si_status) : "failed";
        std::printf("FAIL  %s: %s\n%s\n", run.name.c_str(), how, output.c_str());
    }
    return true;
}

int run_each(const char* program, const Catch::Config& config) {
    Tally tally;
    std::list<Run> running;
    const auto drain_to = [&](std::size_t limit) {
        while (running.size() > limit) {
            sleep_ms(5);
            running.remove_if([&](const Run& run) { return finish(run, tally); });
        }
    };
    const auto& all = Catch::getAllTestCasesSorted(config);
    for (const auto& test : Catch::filterTests(all, config.testSpec(), config)) {
        running.push_back(start(program, test.getTestCaseInfo().name));
        drain_to(setting("RSTEST_JOBS", 3) - 1);
    }
    drain_to(0);
    std::printf("%s: %d passed, %d skipped, %d failed\n", expected_path().c_str(), tally.passed,
                tally.skipped, tally.failed);
    return tally.failed == 0 && tally.passed + tally.skipped > 0 ? 0 : 1;
}

}  // namespace
}  // namespace rs::test

int main(int argc, char** argv) {
    // Whoever started us may have ignored or blocked signals that the cases count on.
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    signal(SIGPIPE, SIG_DFL);

    Catch::Session session;
    if (const int status = session.applyCommandLine(argc, argv)) return status;
    const Catch::ConfigData& asked = session.configData();
    if (rs::test::setting("RSTEST_DIRECT", 0) != 0 || asked.listTests || asked.listTags ||
        asked.showHelp) {
        return session.run() == 0 ? 0 : 1;
    }
    return rs::test::run_each(argv[0], session.config());
}
