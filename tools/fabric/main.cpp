// rsocket-fabric: see its manual page.
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "tools/fabric/connection.hpp"
#include "tools/fabric/roles.hpp"

namespace rs::fabric {
namespace {

constexpr const char* relaunched = "RSOCKET_FABRIC_PRELOADED";

// Starts this program again as any other is started, but with none of this host's rules.
[[noreturn]] void relaunch(int argc, char** argv) {
    const std::string self = tools::read_link("/proc/self/exe");
    const std::string directory = self.substr(0, self.rfind('/'));
    std::string launcher = directory + "/rsocket-run";
    // In a build directory.
    if (access(launcher.c_str(), X_OK) != 0) launcher = directory + "/../scripts/rsocket-run";

    setenv(relaunched, "1", 1);
    setenv("RS_CONFIG_DIR", "/proc", 1);  // It cannot have any.
    unsetenv("RS_REQUIRE");
    std::vector<const char*> command = {launcher.c_str(), "--handshake=auto", "--via=shm,rdma",
                                        "--promote-after=0", self.c_str()};
    command.insert(command.end(), argv + 1, argv + argc + 1);
    execv(launcher.c_str(), const_cast<char**>(command.data()));
    const std::string error = std::strerror(errno);
    throw Failure{"cannot run " + directory + "/rsocket-run: " + error,
                  "Install the whole package."};
}

}  // namespace
}  // namespace rs::fabric

int main(int argc, char** argv) {
    using namespace rs::fabric;
    const Options options = parse_options(argc, argv);
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    try {
        if (std::getenv(relaunched) == nullptr) relaunch(argc, argv);
        return options.host.empty() ? run_server(options) : run_client(options);
    } catch (const Failure& failure) {
        std::fprintf(stderr, "rsocket-fabric: %s\n%s\n",
                     rs::tools::printable(failure.problem).c_str(), failure.remedy.c_str());
        return 1;
    }
}
