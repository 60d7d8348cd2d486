#include "config/settings.hpp"

#include <netinet/in.h>
#include <sys/auxv.h>
#include <sys/socket.h>

#include <algorithm>
#include <new>

#include "config/file.hpp"
#include "config/report.hpp"
#include "config/script.hpp"
#include "config/text.hpp"
#include "core/base/tuning.hpp"

namespace rs::config {
namespace {

struct Tunable {
    const char* file;
    const char* variable;
    std::uint32_t least;
    std::uint32_t most;
    void (*store)(Tunables&, std::uint32_t);
};

template <auto field>
void store(Tunables& tunables, std::uint32_t value) {
    tunables.*field = value;
}

constexpr Tunable tunable_table[] = {
    {"mem_default", nullptr, 2048, 1 << 30, store<&Tunables::receive_bytes>},
    {"wmem_default", nullptr, 2048, 1 << 30, store<&Tunables::send_bytes>},
    {"sqsize_default", "RS_SQ_SIZE", 16, 65534, store<&Tunables::sq_size>},
    {"rqsize_default", "RS_RQ_SIZE", 16, 65534, store<&Tunables::rq_size>},
    {"inline_default", "RS_INLINE", 0, 65534, store<&Tunables::inline_size>},
    {"iomap_size", nullptr, 0, 32512, store<&Tunables::iomap_size>},
    {"polling_time", nullptr, 0, 10'000'000, store<&Tunables::polling_time_us>},
};

struct OptionVariable {
    const char* variable;
    const char* option;
};

constexpr OptionVariable option_variables[] = {
    {"RS_HANDSHAKE", "handshake"},
    {"RS_VIA", "via"},
    {"RS_REQUIRE", "require"},
    {"RS_PROMOTE_AFTER", "promote_after"},
};

class Loader {
public:
    Loader(const char* const* environment, Report& report)
        : report_(report), settings_(report.settings) {
        // As ld.so does, distrust the caller of a setuid program.
        if (getauxval(AT_SECURE) != 0) return;
        for (; environment != nullptr && *environment != nullptr; ++environment) {
            if ((*environment)[0] != 'R') continue;
            std::string_view value = *environment;
            const std::string_view name = take_until(value, '=');
            if (name.starts_with("RS_") || name == "RDMAV_FORK_SAFE") {
                variables_.push_back({name, value});
            }
        }
    }

    void run(std::string_view program, const char* const* arguments, const std::string& root,
             const std::string& cwd) {
        find_directory(root, cwd);
        read_options();
        read_rules(names_of(program, has_directory_ ? arguments : nullptr, root, cwd));
        for (const Tunable& tunable : tunable_table) read_tunable(tunable);
        read_rendezvous_dir();
        read_logging();
        settings_.tunables.fork_mode = parse_number(word("RDMAV_FORK_SAFE")).value_or(0) != 0;
        if (settings_.tunables.fork_mode) note("fork_mode", "RDMAV_FORK_SAFE");
        review_unread_variables();
    }

private:
    struct Variable {
        std::string_view name;
        std::string_view value;
    };

    // Empty if unset.
    std::string_view variable(const char* name) {
        if (variables_.empty()) return {};
        known_.emplace_back(name);
        const auto found = std::ranges::find(variables_, known_.back(), &Variable::name);
        return found == variables_.end() ? std::string_view() : found->value;
    }

    // An environment file that was saved on Windows leaves a carriage return in each value.
    std::string word(const char* name) {
        const std::string text = normalise(variable(name));
        std::string_view rest = text;
        return std::string(trim(take_until(rest, '\n')));
    }

    void warn(const std::string& where, const std::string& problem) {
        settings_.warnings.push_back(where + ": " + problem);
    }
    void note(const char* setting, const std::string& origin) {
        report_.sources.push_back({setting, origin});
    }

    void find_directory(const std::string& root, const std::string& cwd) {
        const std::string_view given = variable("RS_CONFIG_DIR");
        std::string& directory = report_.directory;
        directory = given.empty() ? RS_CONFIG_DIR : given;
        directory.insert(0, directory.starts_with('/') ? root : cwd);
        if (!directory.ends_with('/')) directory += '/';
        // One system call settles the common case, in which there is no directory.
        has_directory_ = exists(directory);
        if (given.empty()) return;
        note("config_dir", "RS_CONFIG_DIR");
        if (!has_directory_) warn("RS_CONFIG_DIR", "there is no directory " + std::string(given));
    }

    File read(const char* name) { return has_directory_ ? read_file(path_of(name)) : File{}; }
    std::string path_of(const char* name) const { return report_.directory + name; }

    void read_options() {
        for (const auto& [name, option] : option_variables) {
            const std::string value = word(name);
            if (value.empty()) continue;
            if (const std::string problem = options_.set(option, value); problem.empty()) {
                note(option, name);
            } else if (std::string_view(option) == "via") {
                // It may have been meant to exclude.
                options_.via = Options::Via{};
                note(option, name);
                warn(name, problem + "; every socket stays on the kernel");
            } else {
                warn(name, problem + "; it is ignored");
            }
        }
        options_.apply_to(settings_.defaults);
    }

    void read_rules(Names names) {
        const std::string path = path_of("preload_config");
        const File file = read("preload_config");
        if (file.state == File::State::refused) {
            return warn(path, file.text + ", so every socket stays on the kernel");
        }
        report_.rules = parse_rules(file.text, names, path, settings_.warnings);
        for (const Rule& rule : report_.rules) {
            Match match{rule.domain, rule.type, rule.protocol, rule.condition, {}};
            rule.options.apply_to(match.policy);
            const bool excludes = match.policy.excludes();
            options_.apply_to(match.policy);
            if (excludes && !match.policy.excludes()) {
                report_.overrides.push_back("RS_VIA or --via overrides the exclusion at " + path +
                                            ":" + std::to_string(rule.line));
            }
            settings_.matches.push_back(match);
        }
        unsigned denies_native = 0;
        for (const int domain : {AF_INET, AF_INET6}) {
            for (const int type : {SOCK_STREAM, SOCK_DGRAM})
                denies_native = std::max(denies_native, merge_undecided(domain, type));
        }
        if (denies_native == 0) return;
        warn(path + ":" + std::to_string(denies_native),
             "the handshake is chosen before port= and peer= can be known, so the sockets that "
             "fit this line's columns use handshake=auto, not native");
    }

    // Returns the line of a condition that keeps such sockets from the native handshake, or 0.
    unsigned merge_undecided(int domain, int type) {
        Policy& merged = settings_.undecided[domain == AF_INET6][type == SOCK_DGRAM];
        merged = {.via_shm = false, .via_rdma = false, .promote_after = ~0U, .undecided = domain};
        // A stream decides at its first call.
        if (type == SOCK_STREAM) merged.promote_after = 0;
        unsigned line = 0;
        bool native = false;
        for (std::size_t i = 0; i < settings_.matches.size(); ++i) {
            const Match& match = settings_.matches[i];
            if (!match.fits(domain, type)) continue;
            if (line == 0 && !match.condition.empty()) line = report_.rules[i].line;
            if (const Policy& policy = match.policy; !policy.excludes()) {
                merged.via_shm |= policy.via_shm;
                merged.via_rdma |= policy.via_rdma;
                merged.require |= policy.require;
                merged.promote_after = std::min<std::uint32_t>(
                    merged.promote_after.value_or(0),
                    policy.promote_after.value_or(tuning::rdma_threshold.calls));
                native |= policy.is_native();
            }
            if (match.condition.empty()) break;
        }
        return native ? line : 0;
    }

    void read_tunable(const Tunable& tunable) {
        const File file = read(tunable.file);
        if (file.state == File::State::refused) {
            warn(path_of(tunable.file), file.text + "; it is ignored");
        } else {
            read_tunable_text(tunable, file.text);
        }
        if (tunable.variable == nullptr) return;
        // To rdma-core, 0 in a variable means unset.
        const std::string value = word(tunable.variable);
        if (value.empty() || parse_number(value) == 0U) return;
        if (set(tunable, value, tunable.variable)) note(tunable.file, tunable.variable);
    }

    void read_tunable_text(const Tunable& tunable, std::string_view text) {
        bool seen = false;
        for (unsigned line = 1; !text.empty(); ++line) {
            const std::string_view value = content_of(take_until(text, '\n'));
            if (value.empty()) continue;
            const std::string where = path_of(tunable.file) + ":" + std::to_string(line);
            if (seen) return warn(where, "a second value, " + quoted(value) + ", is ignored");
            if (set(tunable, value, where)) note(tunable.file, path_of(tunable.file));
            seen = true;
        }
    }

    bool set(const Tunable& tunable, std::string_view value, const std::string& where) {
        const auto number = parse_number(value);
        const auto range = [&] {
            return std::to_string(tunable.least) + " to " + std::to_string(tunable.most);
        };
        if (!number) {
            warn(where, "bad number " + quoted(value) + " (use " + range() + "); it is ignored");
            return false;
        }
        const auto kept = std::clamp<std::uint64_t>(*number, tunable.least, tunable.most);
        if (kept != *number) {
            warn(where,
                 quoted(value) + " is outside " + range() + "; using " + std::to_string(kept));
        }
        tunable.store(settings_.tunables, static_cast<std::uint32_t>(kept));
        return true;
    }

    void read_rendezvous_dir() {
        std::string path = word("RS_RENDEZVOUS_DIR");
        if (path.empty()) return;
        note("rendezvous_dir", "RS_RENDEZVOUS_DIR");
        // The program may change its own directory.
        if (!path.starts_with('/'))
            return warn("RS_RENDEZVOUS_DIR", quoted(path) + " is not a full path; it is ignored");
        if (path.size() > longest_rendezvous_dir) {
            return warn("RS_RENDEZVOUS_DIR", quoted(path) + " is longer than " +
                                                 std::to_string(longest_rendezvous_dir) +
                                                 " bytes; it is ignored");
        }
        settings_.rendezvous_dir = std::move(path);
    }

    void read_logging() {
        const std::string level = word("RS_LOG");
        if (same_word(level, "info") || same_word(level, "debug")) {
            settings_.log_level = same_word(level, "info") ? LogLevel::info : LogLevel::debug;
            note("log", "RS_LOG");
        } else if (!level.empty() && !same_word(level, "warning")) {
            warn("RS_LOG",
                 "unknown level " + quoted(level) + " (use warning, info or debug); it is ignored");
        }

        settings_.log_file = variable("RS_LOG_FILE");
        if (!settings_.log_file.empty()) note("log_file", "RS_LOG_FILE");

        const std::string stats = word("RS_STATS");
        if (const auto wanted = parse_switch(stats)) {
            settings_.print_stats = *wanted;
            note("stats", "RS_STATS");
        } else if (!stats.empty()) {
            warn("RS_STATS", "unknown value " + quoted(stats) + " (use 1 or 0); it is ignored");
        }
        settings_.stats_pid = static_cast<int>(parse_number(word("RS_STATS_PID")).value_or(0));
    }

    // Other programs use RS_* names too, so only a near miss counts as a misspelling.
    void review_unread_variables() {
        for (const Variable& given : variables_) {
            if (std::ranges::find(known_, given.name) != known_.end()) continue;
            const auto distance = [&](std::string_view name) {
                return edit_distance(name, given.name);
            };
            const std::string_view nearest = std::ranges::min(known_, {}, distance);
            if (distance(nearest) > 2) {
                report_.foreign_variables.emplace_back(given.name);
                continue;
            }
            report_.misspellings.push_back("unknown variable " + quoted(given.name) +
                                           " (did you mean " + std::string(nearest) + "?)");
        }
    }

    Report& report_;
    Settings& settings_;
    std::vector<Variable> variables_;
    std::vector<std::string_view> known_;
    Options options_;
    bool has_directory_ = false;
};

}  // namespace

[[gnu::hot]] bool Match::fits(int socket_domain, int socket_type) const {
    const int natural = socket_type == SOCK_STREAM ? IPPROTO_TCP : IPPROTO_UDP;
    return domain.value_or(socket_domain) == socket_domain &&
           type.value_or(socket_type) == socket_type && protocol.value_or(natural) == natural &&
           (socket_domain != AF_IB || condition.empty());
}

[[gnu::hot]] const Policy* Settings::policy_for(int domain, int type, int protocol) const {
    type &= ~(SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (domain != AF_INET && domain != AF_INET6 && domain != AF_IB) return nullptr;
    if (type != SOCK_STREAM && type != SOCK_DGRAM) return nullptr;
    const int natural = type == SOCK_STREAM ? IPPROTO_TCP : IPPROTO_UDP;
    if (protocol != 0 && protocol != natural) return nullptr;
    for (const Match& match : matches) {
        if (!match.fits(domain, type)) continue;
        return match.condition.empty() ? &match.policy
                                       : &undecided[domain == AF_INET6][type == SOCK_DGRAM];
    }
    return nullptr;
}

const Policy* Settings::policy_between(int domain, int type, const Ends& ends) const {
    for (const Match& match : matches) {
        if (match.fits(domain, type) && match.condition.holds(ends)) return &match.policy;
    }
    return nullptr;
}

Report inspect(const char* program, const char* const* environment, const char* const* arguments,
               const std::string& root, const std::string& working_directory) {
    Report report;
    Loader(environment, report)
        .run(program == nullptr ? "" : program, arguments, root, working_directory);
    return report;
}

Settings load(const char* program, const char* const* environment, const char* const* arguments) {
    try {
        Report report = inspect(program, environment, arguments);
        std::vector<std::string>& warnings = report.settings.warnings;
        warnings.insert(warnings.end(), report.overrides.begin(), report.overrides.end());
        warnings.insert(warnings.end(), report.misspellings.begin(), report.misspellings.end());
        return std::move(report.settings);
    } catch (const std::bad_alloc&) {
        return {};
    }
}

}  // namespace rs::config
