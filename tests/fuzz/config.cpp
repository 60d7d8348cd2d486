// Any bytes as preload_config, and each line of them as a variable.
#include <algorithm>
#include <array>
#include <cstdlib>

#include "config/rules.hpp"
#include "config/text.hpp"

namespace {

void require(bool condition) {
    if (!condition) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    using namespace rs::config;
    const std::string text = normalise({reinterpret_cast<const char*>(data), size});
    std::vector<std::string> problems;
    const std::vector<Rule> rules =
        parse_rules(text, std::array{std::string("nginx")}, "file", problems);
    require(rules.size() <= 4 * 3 * 3 && problems.size() <= 12);
    for (const std::string& problem : problems) {
        require(std::ranges::all_of(problem, [](char c) { return c >= ' ' && c <= '~'; }));
    }

    std::vector<std::string> variables;
    for (std::string_view rest = text; !rest.empty();) {
        // The directory is fixed: the input must not choose which files are read.
        const std::string_view line = take_until(rest, '\n');
        if (!line.starts_with("RS_CONFIG_DIR")) variables.emplace_back(line);
    }
    std::vector<const char*> environment{"RS_CONFIG_DIR=/nonexistent"};
    for (const std::string& variable : variables) environment.push_back(variable.c_str());
    environment.push_back(nullptr);
    const Tunables tunables = load("nginx", environment.data()).tunables;
    require(tunables.sq_size >= 16 && tunables.rq_size >= 16 && tunables.inline_size <= 65534);
    return 0;
}
