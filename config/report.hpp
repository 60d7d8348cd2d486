// The settings together with where each came from, for the tools.
#pragma once

#include <string>
#include <vector>

#include "config/rules.hpp"
#include "config/settings.hpp"

namespace rs::config {

struct Report {
    struct Source {
        std::string setting;  // a rule option or a tunable file's name, "log", "stats", ...
        std::string origin;   // a variable's name, or a path
    };

    Settings settings;
    std::string directory;
    std::vector<Rule> rules;      // one for each of settings.matches
    std::vector<Source> sources;  // those that a rule did not set; the last for a setting counts
    std::vector<std::string> misspellings;       // warnings that are not in settings.warnings
    std::vector<std::string> overrides;          // likewise: exclusions that a variable has undone
    std::vector<std::string> foreign_variables;  // other RS_* names
};

// Like load(). `root` and `working_directory` are put before absolute and relative paths, to see
// the files as another process does.
Report inspect(const char* program, const char* const* environment, const char* const* arguments,
               const std::string& root = {}, const std::string& working_directory = {});

}  // namespace rs::config
