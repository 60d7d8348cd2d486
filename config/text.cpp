#include "config/text.hpp"

#include <algorithm>
#include <boost/endian/conversion.hpp>
#include <boost/locale/encoding_utf.hpp>
#include <charconv>
#include <limits>

namespace rs::config {
namespace {

using namespace std::string_view_literals;

char lower(char c) {
    return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
}

// A lone surrogate is dropped: it can only be part of a comment or of a bad word.
std::string from_utf16(std::string_view bytes, bool big_endian) {
    const auto load = big_endian ? boost::endian::load_big_u16 : boost::endian::load_little_u16;
    std::u16string units;
    for (std::size_t i = 0; i + 1 < bytes.size(); i += 2)
        units += load(reinterpret_cast<const unsigned char*>(&bytes[i]));
    return boost::locale::conv::utf_to_utf<char>(units);
}

struct Replacement {
    std::string_view from;
    char to;
};

constexpr Replacement replacements[] = {
    {"\r\n", '\n'},        {"\r", '\n'}, {"\t", ' '},
    {"\v", ' '},           {"\f", ' '},  {"\x1a", ' '},  // the end-of-file mark of DOS
    {"\xc2\xa0", ' '},                                   // a no-break space, pasted from a web page
    {"\xe2\x80\x8b", ' '},                               // a zero-width space, likewise
    {"\xef\xbb\xbf", ' '},  // a byte order mark, also where two files were joined
};

}  // namespace

std::string normalise(std::string_view bytes) {
    std::string wide;
    if (bytes.size() >= 2 && (bytes[0] == '\0') != (bytes[1] == '\0')) {
        bytes = wide = from_utf16(bytes, bytes[0] == '\0');
    } else if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
        bytes = wide = from_utf16(bytes, bytes[0] == '\xfe');
    }
    std::string text;
    text.reserve(bytes.size());
    while (!bytes.empty()) {
        Replacement next{bytes.substr(0, 1), bytes[0]};
        if (bytes[0] < ' ' || bytes[0] > '~') {
            for (const Replacement& replacement : replacements) {
                if (!bytes.starts_with(replacement.from)) continue;
                next = replacement;
                break;
            }
        }
        text += next.to;
        bytes.remove_prefix(next.from.size());
    }
    return text;
}

std::string_view take_until(std::string_view& text, char separator) {
    const std::string_view head = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(text.size(), head.size() + 1));
    return head;
}

std::string_view take_word(std::string_view& text) {
    text = trim(text);
    return take_until(text, ' ');
}

std::string_view trim(std::string_view text) {
    while (text.starts_with(' ')) text.remove_prefix(1);
    while (text.ends_with(' ')) text.remove_suffix(1);
    return text;
}

std::string_view base_name(std::string_view path) {
    return path.substr(path.rfind('/') + 1);
}

std::string_view content_of(std::string_view line) {
    return trim(take_until(line, '#'));
}

bool same_word(std::string_view a, std::string_view b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                      [](char x, char y) { return lower(x) == lower(y); });
}

bool starts_with(std::string_view text, std::string_view prefix) {
    return same_word(text.substr(0, prefix.size()), prefix);
}

unsigned edit_distance(std::string_view a, std::string_view b) {
    constexpr unsigned longest = 32;
    if (a.size() >= longest || b.size() >= longest) return longest;
    unsigned row[longest];
    for (unsigned j = 0; j <= b.size(); ++j) row[j] = j;
    for (const char letter : a) {
        unsigned diagonal = row[0]++;
        for (unsigned j = 1; j <= b.size(); ++j) {
            const unsigned replace = diagonal + (lower(letter) == lower(b[j - 1]) ? 0 : 1);
            diagonal = row[j];
            row[j] = std::min({replace, row[j] + 1, row[j - 1] + 1});
        }
    }
    return row[b.size()];
}

std::optional<std::uint64_t> parse_number(std::string_view word) {
    if (word.starts_with('+')) word.remove_prefix(1);
    std::uint64_t value = std::numeric_limits<std::uint64_t>::max();
    const char* end = std::from_chars(word.begin(), word.end(), value).ptr;
    return word.empty() || end != word.end() ? std::nullopt : std::optional(value);
}

std::optional<bool> parse_switch(std::string_view word) {
    for (const auto yes : {"1"sv, "yes"sv, "true"sv, "on"sv}) {
        if (same_word(word, yes)) return true;
    }
    for (const auto no : {"0"sv, "no"sv, "false"sv, "off"sv}) {
        if (same_word(word, no)) return false;
    }
    return std::nullopt;
}

std::string quoted(std::string_view word) {
    constexpr std::size_t longest = 40;
    constexpr char digits[] = "0123456789abcdef";
    std::string text = "'";
    for (const char c : word.substr(0, longest)) {
        const auto byte = static_cast<unsigned char>(c);
        if (byte >= ' ' && byte <= '~') {
            text += c;
        } else {
            text += {'\\', 'x', digits[byte >> 4], digits[byte & 15]};
        }
    }
    return text + (word.size() > longest ? "...'" : "'");
}

}  // namespace rs::config
