#include "core/status/status_summary.hpp"

#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "core/base/deep_stack.hpp"
#include "core/base/sys.hpp"
#include "core/guest/fork.hpp"
#include "core/guest/settings.hpp"
#include "core/status/log_sink.hpp"

namespace rs::status {
namespace {

using Total = std::atomic<std::uint64_t>;

struct Totals {
    Total sockets{0};
    Total accelerated{0};
    Total dropped{0};
    Total bytes[std::size(path_names)]{};
    Total reasons[2 * peers_bit]{};
};

constinit guest::PerProcess<Totals> totals;

// Collected first and written at once, so that processes which end together do not interleave.
class Text {
public:
    [[gnu::format(printf, 2, 3)]] void add(const char* format, ...) {
        va_list arguments;
        va_start(arguments, format);
        const int added =
            std::vsnprintf(text_ + length_, sizeof text_ - length_, format, arguments);
        va_end(arguments);
        length_ = std::min(length_ + static_cast<std::size_t>(added), sizeof text_ - 1);
    }

    void add_bytes(std::uint64_t bytes) {
        constexpr const char* units[] = {"KiB", "MiB", "GiB", "TiB"};
        if (bytes < 1024) return add("%lu B", bytes);
        std::size_t unit = 0;
        for (; bytes >= 1 << 20 && unit + 1 < std::size(units); ++unit) bytes >>= 10;
        add("%lu.%lu %s", bytes >> 10, (bytes & 1023) * 10 >> 10, units[unit]);
    }

    void write() const { write_log(text_, length_); }

private:
    char text_[2048];
    std::size_t length_ = 0;
};

const char* plural(std::uint64_t count) {
    return count == 1 ? "" : "s";
}

void add_heading(Text& text) {
    std::array name = guest::first_name();
    std::ranges::replace_if(
        name, [](char c) { return c > 0 && c < ' '; }, '?');
    text.add("rspreload: summary of %s[%d]: ", name.data(), guest::process_id());
}

void write_summary(Reason refusal) {
    const Totals& sum = totals.get();

    Text text;
    add_heading(text);
    if (sum.sockets == 0) {
        if (refusal != Reason::none) {
            text.add("%s (%s)\n", text_of(refusal), name_of(refusal));
        } else {
            text.add("no socket that a rule matches carried data in this process\n");
        }
        return text.write();
    }

    text.add("%lu of %lu socket%s accelerated\n", sum.accelerated.load(), sum.sockets.load(),
             plural(sum.sockets));
    for (std::size_t path = std::size(path_names); path-- > 0;) {
        if (sum.bytes[path] == 0) continue;
        text.add("  %-6s  ", path_names[path]);
        text.add_bytes(sum.bytes[path]);
        text.add("\n");
    }
    for (std::size_t code = 1; code < std::size(sum.reasons); ++code) {
        if (sum.reasons[code] == 0) continue;
        const auto reason = static_cast<Reason>(code);
        text.add("  %lu on the kernel: %s (%s)\n", sum.reasons[code].load(), text_of(reason),
                 name_of(reason));
    }
    if (sum.dropped != 0) {
        text.add("  %lu malformed datagram%s dropped\n", sum.dropped.load(), plural(sum.dropped));
    }
    text.write();
}

}  // namespace

[[gnu::hot]] void add_to_summary(const Figures& figures, Path lane, std::uint64_t kernel_bytes) {
    if (!guest::settings().print_stats) return;
    const std::uint64_t lane_bytes = figures.lane_bytes();
    // Listeners and unused sockets would only hide the ones that matter.
    if (lane_bytes == 0 && kernel_bytes == 0) return;
    Totals& sum = totals.get();
    ++sum.sockets;
    sum.dropped += figures.dropped.get();
    sum.bytes[static_cast<unsigned>(Path::kernel)] += kernel_bytes;
    sum.bytes[static_cast<unsigned>(lane)] += lane_bytes;
    ++(lane_bytes != 0 ? sum.accelerated
                       : sum.reasons[static_cast<unsigned>(figures.reason.load())]);
}

[[gnu::hot]] void print_summary(Reason refusal) {
    const config::Settings& wanted = guest::settings();
    if (!wanted.print_stats) return;
    if (!totals.exists() && wanted.stats_pid != sys::call(SYS_getpid)) return;
    const guest::Critical critical;
    base::on_deep_stack([refusal] { write_summary(refusal); });
}

}  // namespace rs::status
