// The effective settings, their sources, and the rules that match.
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "config/file.hpp"
#include "config/text.hpp"
#include "core/base/local_name.hpp"
#include "core/status/off_switch.hpp"
#include "tools/check/findings.hpp"

namespace rs::tools {
namespace {

using config::Policy;

struct Kind {
    const char* name;
    int domain;
    int type;
};

constexpr Kind kinds[] = {
    {"TCP", AF_INET, SOCK_STREAM},  {"TCP6", AF_INET6, SOCK_STREAM}, {"UDP", AF_INET, SOCK_DGRAM},
    {"UDP6", AF_INET6, SOCK_DGRAM}, {"AF_IB", AF_IB, SOCK_STREAM},
};

std::string via_text(const Policy& policy) {
    if (policy.via_shm) return policy.via_rdma ? "shm,rdma" : "shm";
    return policy.via_rdma ? "rdma" : "none";
}

std::string number_text(const std::optional<std::uint32_t>& value) {
    return value ? std::to_string(*value) : "automatic";
}

class Printer {
public:
    Printer(const config::Report& report, const std::string& flags)
        : report_(report), flags_(flags) {}

    // `fallback` is its source unless a flag, variable or tunable file sets it.
    void print(const std::string& setting, std::string value,
               const std::string& fallback = "default") const {
        value.resize(std::max<std::size_t>(value.size(), 10), ' ');
        std::string origin = fallback;
        for (const auto& source : report_.sources) {
            if (source.setting == setting) origin = flag_or(source.origin);
        }
        print_item(setting, value + " (" + origin + ")");
    }

private:
    [[nodiscard]] std::string flag_or(const std::string& variable) const {
        const std::size_t at = flags_.rfind(" " + variable + "=");
        if (at == std::string::npos) return variable;
        std::string_view rest = std::string_view(flags_).substr(at + variable.size() + 2);
        return std::string(config::take_word(rest));
    }

    const config::Report& report_;
    const std::string& flags_;
};

void print_policy(const Printer& printer, const config::Rule& rule, const Policy& policy,
                  const std::string& table, bool denies_native) {
    const std::string place = table + ":" + std::to_string(rule.line);
    print_item("rule", rule.line == 0 ? "none is needed: " + table + " has no rules"
                                      : rule.text + " (" + place + ")");
    const auto source = [&](bool in_rule) { return in_rule ? place : "default"; };
    const config::Options& options = rule.options;
    if (denies_native) {
        print_item("handshake", "auto       (port= or peer=)");
    } else {
        printer.print("handshake", policy.is_native() ? "native" : "auto",
                      source(options.handshake.has_value()));
    }
    printer.print("via", via_text(policy), source(options.via.has_value()));
    printer.print("require", policy.require ? "yes" : "no", source(options.require.has_value()));
    printer.print("promote_after", number_text(policy.promote_after),
                  source(options.promote_after.has_value()));
}

void review_policy(const std::string& sockets, const Policy& policy, bool has_rdma,
                   Findings& findings) {
    const bool native = policy.is_native();
    if (native && policy.via_shm && !policy.via_rdma) {
        findings.push_back({sockets + ": handshake=native has no shared-memory lane",
                            "use handshake=auto, or allow rdma in via"});
    } else if (policy.via_rdma && (native || !policy.via_shm) && !has_rdma) {
        findings.push_back({sockets + ": the settings ask for RDMA, and no port is usable",
                            "use handshake=auto and via=shm,rdma, which also work without it"});
    }
}

void print_rules(const Printer& printer, const config::Report& report, const std::string& program,
                 bool has_rdma, Findings& findings) {
    const config::Settings& settings = report.settings;
    const std::string table = report.directory + "preload_config";
    const std::string owner = program.empty() ? "a program that no rule names" : program;
    // Those that no rule has taken in full so far.
    std::vector<Kind> left(std::begin(kinds), std::end(kinds));
    const auto describe = [&](const std::vector<Kind>& some, std::size_t rule) {
        std::string names;
        bool taken = false;
        for (const Kind& kind : some) {
            names += (names.empty() ? "" : ", ") + std::string(kind.name);
            for (std::size_t i = 0; i < rule; ++i)
                taken |= settings.matches[i].fits(kind.domain, kind.type);
        }
        return names.empty() ? names : (taken ? "Other " : "") + names + " sockets of " + owner;
    };
    for (std::size_t i = 0; i < settings.matches.size(); ++i) {
        const config::Match& match = settings.matches[i];
        const auto fits = [&](const Kind& kind) { return match.fits(kind.domain, kind.type); };
        for (const bool denies_native : {true, false}) {
            std::vector<Kind> some;
            std::ranges::copy_if(left, std::back_inserter(some), [&](const Kind& kind) {
                if (!fits(kind)) return false;
                const bool denied = match.policy.is_native() &&
                                    settings.policy_for(kind.domain, kind.type, 0)->undecided != 0;
                return denied == denies_native;
            });
            if (some.empty()) continue;
            std::string sockets = describe(some, i);
            if (!match.condition.empty()) sockets += ", with " + match.condition.text();
            print_heading(sockets);
            print_policy(printer, report.rules[i], match.policy, table, denies_native);
            if (!denies_native) review_policy(sockets, match.policy, has_rdma, findings);
        }
        if (match.condition.empty()) std::erase_if(left, fits);
    }
    const std::string unmatched = describe(left, settings.matches.size());
    if (unmatched.empty()) return;
    print_heading(unmatched);
    print_item("rule", "none matches, so they stay on the kernel");
    if (settings.matches.empty() && settings.warnings.empty() && !program.empty()) {
        const std::string base = program.substr(program.rfind('/') + 1);
        findings.push_back({"no rule matches " + base, "add '" + base + " * * *' to " + table});
    }
}

bool can_append_to(const std::string& path) {
    if (access(path.c_str(), F_OK) == 0) return access(path.c_str(), W_OK) == 0;
    return access((path.substr(0, path.rfind('/') + 1) + ".").c_str(), W_OK) == 0;
}

// Does what a server would.
void check_rendezvous_dir(const std::string& path, Findings& findings) {
    const std::string entry = "check-" + std::to_string(std::random_device()());
    const base::LocalName name = base::LocalName::path(path.c_str(), entry.c_str());
    const Descriptor listener(socket(AF_UNIX, SOCK_SEQPACKET, 0));
    if (const int result = name.bind(listener.get()); result < 0) {
        return findings.push_back(
            {"no socket can be made in RS_RENDEZVOUS_DIR, " + path + ": " + std::strerror(-result),
             "mount a directory with room there, and let every container's user write to it"});
    }
    unlink(name.text().data());
    struct stat status {};
    if (stat(path.c_str(), &status) == 0 && (status.st_mode & S_ISVTX) != 0) {
        findings.push_back(
            {"RS_RENDEZVOUS_DIR is sticky, so only the same user can sweep what a killed server "
             "left",
             "run 'chmod -t " + path + "'"});
    }
    if (read_line("/proc/sys/net/ipv4/tcp_timestamps") == "0") {
        findings.push_back(
            {"TCP timestamps are off, so no connection leaves this network namespace "
             "by shared memory",
             "set net.ipv4.tcp_timestamps to 1"});
    }
}

}  // namespace

void check_settings(const config::Report& report, const std::string& program,
                    const std::string& flags, bool has_rdma, Findings& findings) {
    const Printer printer(report, flags);
    const config::Settings& settings = report.settings;
    const config::Tunables& tunables = settings.tunables;
    constexpr const char* levels[] = {"warning", "info", "debug"};

    print_heading("Settings");
    printer.print("config_dir", report.directory);
    printer.print("rendezvous_dir",
                  settings.rendezvous_dir.empty() ? "none" : settings.rendezvous_dir);
    printer.print("log", levels[static_cast<unsigned>(settings.log_level)]);
    printer.print("log_file", settings.log_file.empty() ? "stderr" : settings.log_file);
    printer.print("stats", settings.print_stats ? "yes" : "no");
    printer.print("mem_default", number_text(tunables.receive_bytes));
    printer.print("wmem_default", number_text(tunables.send_bytes));
    printer.print("sqsize_default", number_text(tunables.sq_size));
    printer.print("rqsize_default", number_text(tunables.rq_size));
    printer.print("inline_default", number_text(tunables.inline_size));
    printer.print("iomap_size", number_text(tunables.iomap_size));
    printer.print("polling_time", number_text(tunables.polling_time_us));
    printer.print("fork_mode", tunables.fork_mode ? "yes" : "no");
    if (config::exists(report.directory + "wake_up_interval")) {
        print_item("wake_up_interval", "has no effect: no wait depends on a timer");
    }
    print_rules(printer, report, program, has_rdma, findings);

    if (rlimit limit{}; getrlimit(guest::mark_resource, &limit) == 0 && status::says_off(limit)) {
        findings.push_back({"lanes are switched off here: what this shell starts inherits that",
                            "run 'ulimit -S -x hard' in it"});
    }
    if (!settings.rendezvous_dir.empty()) check_rendezvous_dir(settings.rendezvous_dir, findings);
    if (!settings.log_file.empty() && !can_append_to(settings.log_file)) {
        findings.push_back({"the log file " + settings.log_file + " cannot be written",
                            "name one in a directory that this user may write to"});
    }
    for (const std::string& words : report.overrides) {
        findings.push_back(
            {words, "leave out the flag and the variable, if the exclusion is to hold"});
    }
    for (const std::string& misspelling : report.misspellings) {
        findings.push_back({misspelling, "correct its name"});
    }
    for (const std::string& name : report.foreign_variables) {
        findings.push_back({"unknown variable " + config::quoted(name),
                            "if it is meant for this library, see librspreload(7) for the names"});
    }
}

}  // namespace rs::tools
