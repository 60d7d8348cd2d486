// rsocket-stat(1).
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "core/base/clock.hpp"
#include "tools/stat/formats.hpp"
#include "tools/stat/options.hpp"
#include "tools/stat/switch.hpp"

namespace rs::tools {
namespace {

void print(const std::string& text) {
    if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() ||
        std::fflush(stdout) != 0) {
        std::perror("rsocket-stat: cannot write");
        std::exit(1);
    }
}

std::string render(const Options& options, const Snapshot& snapshot) {
    if (options.format == Options::Format::json) return as_json(snapshot);
    if (options.format == Options::Format::prometheus) return as_prometheus(snapshot);
    const std::vector<Row>& rows = snapshot.rows;
    if (!options.watch_seconds) return as_table(rows, false);
    return isatty(STDOUT_FILENO) != 0 ? "\033[H\033[2J" + as_table(rows, true)
                                      : as_table(rows, true) + "\n";
}

// Goes on until every process that was asked for has gone.
void watch(const Options& options, Snapshot earlier) {
    using Seconds = std::chrono::duration<double>;
    const timespec pause = base::to_timespec(
        std::chrono::duration_cast<base::Duration>(Seconds(*options.watch_seconds)));
    base::Time then = base::now();
    for (unsigned done = 0; options.count == 0 || done < options.count; ++done) {
        if (!options.pids.empty() && earlier.problems.size() == options.pids.size()) return;
        nanosleep(&pause, nullptr);
        Snapshot snapshot = take_snapshot(options.pids);
        const base::Time now = base::now();
        add_rates(snapshot.rows, earlier.rows, Seconds(now - then).count());
        print(render(options, snapshot));
        earlier = std::move(snapshot);
        then = now;
    }
}

void complain(const std::vector<std::string>& problems) {
    for (const std::string& problem : problems) {
        std::fprintf(stderr, "rsocket-stat: %s\n", problem.c_str());
    }
}

int run(const Options& options) {
    if (options.switches_off) {
        const Switching outcome = switch_lanes(options.pids, *options.switches_off);
        print(outcome.report);
        complain(outcome.problems);
        return outcome.problems.empty() ? 0 : 1;
    }
    const Snapshot snapshot = take_snapshot(options.pids);
    complain(snapshot.problems);
    if (options.watch_seconds) {
        watch(options, snapshot);
    } else {
        print(render(options, snapshot));
        if (snapshot.rows.empty() && options.pids.empty() && isatty(STDOUT_FILENO) != 0) {
            std::fprintf(stderr, "rsocket-stat: no preloaded process has a TCP or UDP socket%s\n",
                         geteuid() == 0 ? "" : " (only root sees other users' processes)");
        }
    }
    return snapshot.problems.empty() ? 0 : 1;
}

}  // namespace
}  // namespace rs::tools

int main(int argc, char** argv) {
    return rs::tools::run(rs::tools::parse_options(argc, argv));
}
