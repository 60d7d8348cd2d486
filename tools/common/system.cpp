#include "tools/common/system.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <boost/locale/utf.hpp>
#include <charconv>
#include <climits>
#include <cstdio>
#include <memory>

namespace rs::tools {

Descriptor open_regular(const std::string& path) {
    const Descriptor handle(open(path.c_str(), O_PATH | O_CLOEXEC));
    struct stat status {};
    if (!handle || fstat(handle.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
        return Descriptor(-1);
    }
    const std::string pinned = "/proc/self/fd/" + std::to_string(handle.get());
    return Descriptor(open(pinned.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

Descriptor open_socket_beside(const std::string& directory, int domain, int type, int protocol) {
    const auto open_here = [&] {
        return Descriptor(socket(domain, type | SOCK_CLOEXEC, protocol));
    };
    const std::string theirs = directory + "/ns/net";
    const std::string ours = "/proc/self/ns/net";
    if (read_link(theirs) == read_link(ours)) return open_here();
    const Descriptor home(open(ours.c_str(), O_RDONLY | O_CLOEXEC));
    const Descriptor away(open(theirs.c_str(), O_RDONLY | O_CLOEXEC));
    if (!home || !away || setns(away.get(), CLONE_NEWNET) != 0) return Descriptor(-1);
    Descriptor made = open_here();
    setns(home.get(), CLONE_NEWNET);
    return made;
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

std::uint64_t from_hex(std::string_view digits) {
    std::uint64_t number = 0;
    std::from_chars(digits.begin(), digits.end(), number, 16);
    return number;
}

std::string as_utf8(std::string_view bytes) {
    namespace utf = boost::locale::utf;
    std::string text;
    while (!bytes.empty()) {
        auto end = bytes.begin();
        const bool valid = utf::is_valid_codepoint(utf::utf_traits<char>::decode(end, bytes.end()));
        const std::size_t length = valid ? end - bytes.begin() : 1;
        text += valid ? bytes.substr(0, length) : "\xef\xbf\xbd";
        bytes.remove_prefix(length);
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
