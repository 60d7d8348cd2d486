#include "config/program_word.hpp"

#include <algorithm>
#include <boost/locale/utf.hpp>

#include "config/text.hpp"

namespace rs::config {
namespace {

namespace utf = boost::locale::utf;

bool is_plain(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
           std::string_view("._+-@").find(c) != std::string_view::npos;
}

// Unicode's blocks of spaces, punctuation, symbols and marks, and what is not UTF-8 at all.
bool is_stray(utf::code_point point) {
    if (point < 0x80) return !is_plain(static_cast<char>(point));
    return point < 0xc0 || (point >= 0x2b0 && point < 0x300) ||
           (point >= 0x2000 && point < 0x2c00) || (point >= 0x3000 && point < 0x3040) ||
           (point >= 0xfe00 && point < 0x10000) || point >= 0xe0000;
}

// What is left of `word` when each stray character but a slash or pattern becomes `gap`.
std::string without_strays(std::string_view word, std::string_view gap) {
    std::string rest;
    for (const char* at = word.begin(); at != word.end();) {
        const char* const start = at;
        const utf::code_point point = utf::utf_traits<char>::decode(at, word.end());
        if (point == utf::illegal || point == utf::incomplete) at = start + 1;
        const bool kept = !is_stray(point) || point == '/' || point == '*' || point == '?';
        rest += kept ? std::string_view(start, at) : gap;
    }
    return rest;
}

// A pattern may mean any name that has its longest fixed part.
bool may_mean(std::string_view name, std::string_view item) {
    if (item.find_first_of("*?") == std::string_view::npos) return starts_with(name, item);
    std::string_view longest;
    while (!item.empty()) {
        const std::string_view part = item.substr(0, item.find_first_of("*?"));
        if (part.size() > longest.size()) longest = part;
        item.remove_prefix(std::min(item.size(), part.size() + 1));
    }
    for (std::size_t at = 0; at <= name.size(); ++at) {
        if (starts_with(name.substr(at), longest)) return true;
    }
    return false;
}

}  // namespace

bool names_match(Names names, std::string_view word) {
    return std::ranges::any_of(names, [word](const auto& name) { return starts_with(name, word); });
}

bool has_stray_characters(std::string_view word) {
    return word.find_first_of("/*?") != std::string_view::npos || without_strays(word, "") != word;
}

bool has_name(std::string_view word) {
    return without_strays(word, "").find_first_not_of("/*?") != std::string::npos;
}

bool may_name(Names names, std::string_view word) {
    // A stray character may part two names, or lie unseen inside one.
    const std::string items = without_strays(word, " ") + " " + without_strays(word, "");
    std::string_view rest = items;
    for (auto item = take_word(rest); !item.empty(); item = take_word(rest)) {
        const auto is_meant = [item](const auto& name) { return may_mean(name, base_name(item)); };
        if (std::ranges::any_of(names, is_meant)) return true;
    }
    return false;
}

}  // namespace rs::config
