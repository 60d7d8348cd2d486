// The part of rsocket-run that a shell cannot do. Only rsocket-run calls it.
#include <algorithm>

#include "tools/check/findings.hpp"

namespace rs::tools {
namespace {

Launch warn_if_unreachable(const std::string& program) {
    Findings findings;
    const Launch launch = check_reach(find_program(program), findings);
    for (const Finding& finding : findings) {
        std::fprintf(stderr, "rsocket-run: warning: %s\n", printable(finding.problem).c_str());
    }
    return launch;
}

// Returns whether the configuration is good.
bool report(const std::string& library, const std::string& flags, const std::string& program) {
    std::printf("rspreload %s\n", RS_VERSION);
    print_item("library", library);
    Findings findings;
    if (!program.empty()) {
        const std::string path = find_program(program);
        print_item("program", path.empty() ? program + " (not found)" : path);
        if (path.empty()) {
            findings.push_back({"there is no program " + program, "give its path, or set PATH"});
        }
        check_reach(path, findings);
    }
    const bool has_rdma = check_host(findings);
    const std::vector<std::string> command = command_of(program);
    std::vector<const char*> words(command.size() + 1);
    std::ranges::transform(command, words.begin(), &std::string::c_str);
    const config::Report config = config::inspect(words[0], environ, &words[1]);
    check_settings(config, program, flags, has_rdma, findings);

    const std::vector<std::string>& errors = config.settings.warnings;
    std::puts(errors.empty() && findings.empty() ? "\nNo problem found." : "");
    for (const std::string& error : errors) std::printf("error: %s\n", printable(error).c_str());
    for (const auto& [problem, remedy] : findings) {
        std::printf("warning: %s\n  remedy: %s\n", printable(problem).c_str(),
                    printable(remedy).c_str());
    }
    return errors.empty();
}

}  // namespace
}  // namespace rs::tools

int main(int argc, char** argv) {
    const std::string_view command = argc > 1 ? argv[1] : "";
    if (command == "report" && argc == 5) {
        return rs::tools::report(argv[2], argv[3], argv[4]) ? 0 : 1;
    }
    if (command == "reach" && argc == 3) {
        return static_cast<int>(rs::tools::warn_if_unreachable(argv[2]));
    }
    std::fputs("This is a part of rsocket-run. Try 'rsocket-run --check [PROGRAM]'.\n", stderr);
    return 2;
}
