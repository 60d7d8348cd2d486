#include "tools/common/system.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <memory>

namespace rs::tools {
namespace {

// The length of the UTF-8 character that `bytes` starts with, or 0.
std::size_t character_length(std::string_view bytes) {
    const auto lead = static_cast<unsigned char>(bytes[0]);
    if (lead < 0x80) return 1;
    const std::size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
    if (lead < 0xc0 || lead > 0xf4 || bytes.size() < length) return 0;
    std::uint32_t code = lead & (0x7fU >> length);
    for (const char next : bytes.substr(1, length - 1)) {
        if ((next & 0xc0) != 0x80) return 0;
        code = code << 6 | (next & 0x3f);
    }
    constexpr std::uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code < least[length] || code > 0x10ffff || surrogate ? 0 : length;
}

}  // namespace

Descriptor open_regular(const std::string& path) {
    const Descriptor handle(open(path.c_str(), O_PATH | O_CLOEXEC));
    struct stat status {};
    if (!handle || fstat(handle.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
        return Descriptor(-1);
    }
    const std::string pinned = "/proc/self/fd/" + std::to_string(handle.get());
    return Descriptor(open(pinned.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

std::string read_all(const std::string& path) {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    std::string text;
    char piece[16384];
    for (ssize_t count = 0; file && (count = read(file.get(), piece, sizeof piece)) > 0;) {
        text.append(piece, count);
    }
    return text;
}

std::string read_line(const std::string& path) {
    std::string text = read_all(path);
    if (text.ends_with('\n')) text.pop_back();
    return text;
}

std::string read_link(const std::string& path) {
    char target[PATH_MAX];
    const ssize_t length = readlink(path.c_str(), target, sizeof target);
    return {target, static_cast<std::size_t>(std::max<ssize_t>(length, 0))};
}

std::vector<std::string> list_directory(const std::string& path) {
    std::vector<std::string> names;
    const std::unique_ptr<DIR, int (*)(DIR*)> directory(opendir(path.c_str()), closedir);
    while (const dirent* entry = directory ? readdir(directory.get()) : nullptr) {
        if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
    }
    return names;
}

std::string as_utf8(std::string_view bytes) {
    std::string text;
    while (!bytes.empty()) {
        const std::size_t length = character_length(bytes);
        text += length == 0 ? "\xef\xbf\xbd" : bytes.substr(0, length);
        bytes.remove_prefix(std::max<std::size_t>(length, 1));
    }
    return text;
}

std::string printable(std::string_view bytes) {
    const std::string valid = as_utf8(bytes);
    std::string text;
    for (std::size_t i = 0; i < valid.size(); ++i) {
        // U+0080 to U+009F are controls too.
        const bool high = valid[i] == '\xc2' && static_cast<unsigned char>(valid[i + 1]) < 0xa0;
        const auto byte = static_cast<unsigned char>(valid[high ? ++i : i]);
        if (high || byte < ' ' || byte == 0x7f) {
            char escape[5];
            std::snprintf(escape, sizeof escape, "\\x%02x", byte);
            text += escape;
        } else {
            text += valid[i];
        }
    }
    return text;
}

std::string byte_count(double bytes) {
    constexpr const char* units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    std::size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < std::size(units); ++unit) bytes /= 1024;
    char text[32];
    std::snprintf(text, sizeof text, "%.*f %s", unit == 0 ? 0 : 1, bytes, units[unit]);
    return text;
}

}  // namespace rs::tools
