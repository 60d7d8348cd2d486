#include "tools/stat/options.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdlib>

namespace rs::tools {

Options parse_options(int argc, char** argv) {
    Options options;
    CLI::App app(
        "Shows which path each socket of each preloaded process takes, and why. "
        "Switches their lanes off and on.",
        "rsocket-stat");
    app.set_version_flag("--version", "rsocket-stat (rspreload) " RS_VERSION);
    auto* pids = app.add_option("-p,--pid", options.pids, "Only these processes")
                     ->delimiter(',')
                     ->check(CLI::Range(1, 1 << 30).description(""))
                     ->type_name("PID");
    double seconds = 1;
    auto* watch = app.add_option("-w,--watch", seconds, "Repeat every second or so, with rates")
                      ->expected(0, 1)
                      ->default_str("1")
                      ->check(CLI::Range(0.01, 86400.0).description(""))
                      ->type_name("[SECONDS]");
    app.add_option("-c,--count", options.count, "Stop watching after this many reports")
        ->check(CLI::Range(1U, 1U << 30).description(""))
        ->type_name("N")
        ->needs(watch);
    auto* json = app.add_flag("-j,--json")->description("Print each report as one line of JSON");
    auto* prometheus = app.add_flag("--prometheus")->description("Print Prometheus text");
    prometheus->excludes(json)->excludes(watch);
    auto* off =
        app.add_flag("--off")->description("Return their lanes to the kernel, and stop promotions");
    auto* on = app.add_flag("--on")->description("Let them promote again")->excludes(off);
    for (auto* flag : {off, on}) flag->excludes(json)->excludes(prometheus)->excludes(watch);
    auto* all = app.add_flag("--all")->description("Switch every preloaded process that you may");
    all->excludes(pids);
    try {
        app.parse(argc, argv);
        if ((*off || *on) && !*all && !*pids) throw CLI::RequiredError("--pid or --all");
        if (*all && !*off && !*on) throw CLI::RequiresError("--all", "--off or --on");
        if (!(seconds > 0)) throw CLI::ValidationError("--watch", "not a number");
    } catch (const CLI::ParseError& error) {
        std::exit(app.exit(error) == 0 ? 0 : 2);
    }
    if (*watch) options.watch_seconds = seconds;
    if (*off || *on) options.switches_off = off->count() != 0;
    if (*json) options.format = Options::Format::json;
    if (*prometheus) options.format = Options::Format::prometheus;
    std::ranges::sort(options.pids);
    options.pids.erase(std::unique(options.pids.begin(), options.pids.end()), options.pids.end());
    return options;
}

}  // namespace rs::tools
