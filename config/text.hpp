// Reading what people type and editors save. Nothing here depends on the locale.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace rs::config {

// UTF-8 with "\n" between lines and " " for every other blank, from UTF-8 or UTF-16, with or
// without a byte order mark, and with any system's line ends.
std::string normalise(std::string_view bytes);

// Removes from `text`, and returns, what comes before the first `separator`, which goes too.
std::string_view take_until(std::string_view& text, char separator);
// The same for the next run of anything but spaces. Empty at the end.
std::string_view take_word(std::string_view& text);
std::string_view trim(std::string_view text);
std::string_view base_name(std::string_view path);
// A line without its comment and surrounding spaces.
std::string_view content_of(std::string_view line);

// These ignore letter case.
bool same_word(std::string_view a, std::string_view b);
bool starts_with(std::string_view text, std::string_view prefix);
// Insertions, deletions and replacements that turn one into the other.
unsigned edit_distance(std::string_view a, std::string_view b);

// Decimal digits only. Saturates.
std::optional<std::uint64_t> parse_number(std::string_view word);
std::optional<bool> parse_switch(std::string_view word);

// In quotes, shortened, and safe to show on a terminal.
std::string quoted(std::string_view word);

}  // namespace rs::config
