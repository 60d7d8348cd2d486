#include "tools/fabric/options.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cstdlib>

namespace rs::fabric {

Options parse_options(int argc, char** argv) {
    Options options;
    CLI::App app(
        "Checks the RDMA fabric between two hosts, and measures it beside TCP.\n"
        "Run it on one host with no HOST, then on the other with the first one's RDMA address.",
        "rsocket-fabric");
    app.set_version_flag("--version", "rsocket-fabric (rspreload) " RS_VERSION);
    auto* host = app.add_option("HOST", options.host, "The host that is waiting")
                     ->type_name("")
                     ->check([](const std::string& text) { return text.empty() ? "empty" : ""; });
    app.add_option("-p,--port", options.port, "The TCP port, at both ends (7470)")
        ->check(CLI::Range(1, 65535).description(""))
        ->type_name("PORT");
    app.add_option("-b,--bind", options.bind, "Wait on this address only")
        ->type_name("ADDRESS")
        ->excludes(host);
    app.add_option("-t,--time", options.seconds, "The length of each measurement (1)")
        ->check(CLI::Range(0.01, 60.0).description(""))
        ->type_name("SECONDS")
        ->needs(host);
    app.add_option("-w,--wait", options.wait, "How long to look for a lane (30)")
        ->check(CLI::Range(1U, 3600U).description(""))
        ->type_name("SECONDS")
        ->needs(host);
    try {
        app.parse(argc, argv);
        if (!(options.seconds > 0)) throw CLI::ValidationError("--time", "not a number");
    } catch (const CLI::ParseError& error) {
        std::exit(app.exit(error) == 0 ? 0 : 2);
    }
    return options;
}

}  // namespace rs::fabric
