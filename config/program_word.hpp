// The first column of a rule, which people type in more ways than the grammar has.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace rs::config {

// What a process goes by: see names_of().
using Names = std::span<const std::string>;

// Whether one of the names starts with `word`.
bool names_match(Names names, std::string_view word);

// Whether `word` has a directory, pattern, quotes, punctuation or invisible character in it, so
// that it would hardly match what its author meant.
bool has_stray_characters(std::string_view word);

// Whether anything is left of it without those.
bool has_name(std::string_view word);

// Whether its author may have meant one of the names by `word`, which is in a line that is wrong.
bool may_name(Names names, std::string_view word);

}  // namespace rs::config
