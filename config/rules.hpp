// The grammar of preload_config.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/program_word.hpp"
#include "config/settings.hpp"

namespace rs::config {

// The parts of a Policy that one rule, or the environment, sets.
struct Options {
    struct Via {
        bool shm = false;
        bool rdma = false;
    };

    std::optional<Handshake> handshake;
    std::optional<Via> via;
    std::optional<bool> require;
    std::optional<std::uint32_t> promote_after;

    // Returns what is wrong, or nothing.
    std::string set(std::string_view name, std::string_view value);
    void apply_to(Policy& policy) const;
};

struct Rule {
    unsigned line = 0;  // 0 for the rule that stands in for an empty table
    std::string text;
    std::string program;  // empty matches every program
    std::optional<int> domain;
    std::optional<int> type;
    std::optional<int> protocol;
    Condition condition;
    Options options;
};

// The rules for a program, in order, less those that an earlier one hides. `text` is normalised.
// Bad lines are described in `problems`, after `path` and their number. One that may name the
// program was perhaps meant to exclude it, so it does.
std::vector<Rule> parse_rules(std::string_view text, Names names, const std::string& path,
                              std::vector<std::string>& problems);

}  // namespace rs::config
