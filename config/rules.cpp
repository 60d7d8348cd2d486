#include "config/rules.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <limits>
#include <span>

#include "config/text.hpp"

namespace rs::config {
namespace {

constexpr unsigned most_problems = 10;

struct Keyword {
    std::string_view word;
    int value;
};

struct Column {
    const char* name;
    std::optional<int> Rule::*field;
    std::string_view prefixes[2];
    std::span<const Keyword> keywords;
    const char* choices;
};

constexpr Keyword domains[] = {{"INET", AF_INET}, {"INET6", AF_INET6}, {"IB", AF_IB}};
constexpr Keyword types[] = {{"STREAM", SOCK_STREAM}, {"DGRAM", SOCK_DGRAM}};
constexpr Keyword protocols[] = {{"TCP", IPPROTO_TCP}, {"UDP", IPPROTO_UDP}};
constexpr Column columns[] = {
    {"domain", &Rule::domain, {"AF_", "PF_"}, domains, "INET, INET6, IB or *"},
    {"type", &Rule::type, {"SOCK_", ""}, types, "STREAM, DGRAM or *"},
    {"protocol", &Rule::protocol, {"IPPROTO_", ""}, protocols, "TCP, UDP or *"},
};

std::string unknown(const char* what, std::string_view word, const char* choices) {
    return std::string("unknown ") + what + " " + quoted(word) + " (use " + choices + ")";
}

std::string parse_column(const Column& column, std::string_view word, Rule& rule) {
    if (word == "*") return {};
    for (const std::string_view prefix : column.prefixes) {
        const std::string_view bare = starts_with(word, prefix) ? word.substr(prefix.size()) : word;
        for (const Keyword& keyword : column.keywords) {
            if (!same_word(bare, keyword.word)) continue;
            rule.*column.field = keyword.value;
            return {};
        }
    }
    return unknown(column.name, word, column.choices);
}

// "via = shm, rdma" becomes "via=shm,rdma".
std::string close_gaps(std::string_view text) {
    const auto joins = [](char c) { return c == '=' || c == ','; };
    std::string result;
    for (auto word = take_word(text); !word.empty(); word = take_word(text)) {
        if (!result.empty() && !joins(result.back()) && !joins(word[0])) result += ' ';
        result += word;
    }
    return result;
}

std::string parse_options(std::string_view text, Rule& rule) {
    const std::string joined = close_gaps(text);
    text = joined;
    for (auto word = take_word(text); !word.empty(); word = take_word(text)) {
        const std::string_view name = take_until(word, '=');
        std::string problem = same_word(name, "port")   ? rule.condition.add_ports(word)
                              : same_word(name, "peer") ? rule.condition.add_peers(word)
                                                        : rule.options.set(name, word);
        if (!problem.empty()) return problem;
    }
    if (rule.domain == AF_IB && !rule.condition.empty())
        return "port= and peer= do not go with the domain 'IB'";
    return {};
}

// Returns what is wrong, or nothing.
std::string parse_rule(std::string_view text, Names names, Rule& rule) {
    std::string_view word = take_word(text);
    if (word != "*") {
        if (has_stray_characters(word) && !names_match(names, word)) {
            return "bad program " + quoted(word) +
                   " (use * or the start of one name, with no directory, pattern or quotes)";
        }
        rule.program = word;
    }
    for (const Column& column : columns) {
        const std::string_view previous = word;
        word = take_word(text);
        if (word.empty()) {
            return std::string("no ") + column.name + " after " + quoted(previous) + " (use " +
                   column.choices + ")";
        }
        if (std::string problem = parse_column(column, word, rule); !problem.empty()) {
            return problem;
        }
    }
    if (rule.type && rule.protocol &&
        (rule.type == SOCK_STREAM) != (rule.protocol == IPPROTO_TCP)) {
        return "protocol " + quoted(word) + " does not go with that type";
    }
    return parse_options(text, rule);
}

// The names in a bad line are its first word, and any before its domain, as in a list. If none can
// be made out, it may be about any program.
bool may_be_about(std::string_view line, Names names) {
    Rule unused;
    std::string_view word = take_word(line);
    if (!has_name(word)) return true;
    do {
        if (has_name(word) && may_name(names, word)) return true;
        word = take_word(line);
    } while (!word.empty() && !parse_column(columns[0], word, unused).empty() &&
             word.find('=') == std::string_view::npos);
    return false;
}

bool hides(const Rule& earlier, const Rule& later) {
    return earlier.condition.empty() && std::ranges::all_of(columns, [&](const Column& column) {
               return !(earlier.*column.field) || earlier.*column.field == later.*column.field;
           });
}

std::string parse_via(std::string_view value, std::optional<Options::Via>& result) {
    Options::Via via;
    if (!same_word(value, "none")) {
        do {
            const std::string_view lane = trim(take_until(value, ','));
            if (same_word(lane, "shm")) {
                via.shm = true;
            } else if (same_word(lane, "rdma")) {
                via.rdma = true;
            } else {
                return unknown("lane", lane, "shm, rdma, shm,rdma or none");
            }
        } while (!value.empty());
    }
    result = via;
    return {};
}

}  // namespace

std::string Options::set(std::string_view name, std::string_view value) {
    if (same_word(name, "via")) return parse_via(value, via);
    if (same_word(name, "handshake")) {
        const bool native = same_word(value, "native");
        if (!native && !same_word(value, "auto")) {
            return unknown("handshake", value, "auto or native");
        }
        handshake = native ? Handshake::native : Handshake::automatic;
    } else if (same_word(name, "require")) {
        require = parse_switch(value);
        if (!require) return unknown("value of require", value, "yes or no");
    } else if (same_word(name, "promote_after") || same_word(name, "promote-after")) {
        const auto calls = parse_number(value);
        if (!calls || *calls > std::numeric_limits<std::uint32_t>::max()) {
            return "bad number of calls " + quoted(value) + " (use 0 to 4294967295)";
        }
        promote_after = static_cast<std::uint32_t>(*calls);
    } else {
        return unknown("option", name,
                       "port=, peer=, handshake=, via=, require= or promote_after=");
    }
    return {};
}

void Options::apply_to(Policy& policy) const {
    policy.handshake = handshake.value_or(policy.handshake);
    policy.require = require.value_or(policy.require);
    if (promote_after) policy.promote_after = promote_after;
    if (via) {
        policy.via_shm = via->shm;
        policy.via_rdma = via->rdma;
        policy.via_given = true;
    }
}

std::vector<Rule> parse_rules(std::string_view text, Names names, const std::string& path,
                              std::vector<std::string>& problems) {
    std::vector<Rule> rules;
    unsigned good = 0;
    unsigned bad = 0;
    for (unsigned line = 1; !text.empty(); ++line) {
        const std::string_view content = content_of(take_until(text, '\n'));
        if (content.empty()) continue;
        Rule rule;
        if (const std::string problem = parse_rule(content, names, rule); !problem.empty()) {
            if (++bad <= most_problems) {
                problems.push_back(path + ":" + std::to_string(line) + ": " + problem +
                                   "; the programs that the line may name stay on the kernel");
            }
            if (!may_be_about(content, names)) continue;
            rule = {};
            rule.options.via = Options::Via{};
        } else {
            ++good;
            if (!names_match(names, rule.program)) continue;
        }
        if (std::ranges::any_of(rules, [&](const Rule& other) { return hides(other, rule); })) {
            continue;
        }
        rule.line = line;
        rule.text = close_gaps(content);
        rules.push_back(std::move(rule));
    }
    if (bad > most_problems) {
        problems.push_back(path + ": " + std::to_string(bad - most_problems) +
                           " more bad lines are not shown");
    }
    if (good == 0 && bad == 0) rules.emplace_back();
    if (good == 0 && bad != 0) {
        problems.push_back(path + ": no rule is valid, so every socket stays on the kernel");
    }
    return rules;
}

}  // namespace rs::config
