#include "config/script.hpp"

#include <algorithm>

#include "config/file.hpp"
#include "config/text.hpp"

namespace rs::config {

std::string interpreter_of(const std::string& path) {
    const std::string start = normalise(start_of_executable(path));
    if (!start.starts_with("#!")) return {};
    std::string_view rest = std::string_view(start).substr(2);
    std::string_view line = take_until(rest, '\n');
    std::string_view word = take_word(line);
    if (base_name(word) != "env") return std::string(word);
    do {
        if (word == "-u" || word == "-C") take_word(line);
        word = take_word(line);
        if (word.starts_with("-S") && word.size() > 2) word.remove_prefix(2);
    } while (word.starts_with('-') || word.find('=') != std::string_view::npos);
    return std::string(word);
}

std::vector<std::string> names_of(std::string_view program, const char* const* arguments,
                                  const std::string& root, const std::string& working_directory) {
    // The interpreter's own options come first.
    constexpr int latest_place = 6;
    std::vector<std::string> names{std::string(base_name(program))};
    for (int i = 0; arguments != nullptr && i < latest_place && arguments[i] != nullptr; ++i) {
        const std::string_view path = arguments[i];
        if (path.starts_with('-')) continue;
        const std::string interpreter =
            interpreter_of((path.starts_with('/') ? root : working_directory) + std::string(path));
        // Not a script that is merely being edited or copied.
        if (base_name(interpreter) == names.back()) names.emplace_back(base_name(path));
    }
    return names;
}

}  // namespace rs::config
