#include "core/guest/small_file.hpp"

#include <dirent.h>
#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory>

#include "core/base/sys.hpp"
#include "core/guest/fd.hpp"

namespace rs::guest {
namespace {

// Those from `first` on that are not ours. Returns 0 or -errno.
template <typename Visit>
int for_each_descriptor(int first, Visit visit) {
    const DescriptorCreation creation;
    const Lock placement(descriptor_registry_mutex());
    const int fd =
        sys::call_int(SYS_openat, AT_FDCWD, "/proc/thread-self/fd", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return fd;
    // Descriptor n is at offset n + 2.
    long result = sys::call(SYS_lseek, fd, first + 2, SEEK_SET);
    if (result > 0) {
        result = for_each_entry<512>(fd, [&](const dirent64& entry) {
            int number = 0;
            std::from_chars(entry.d_name, entry.d_name + std::strlen(entry.d_name), number);
            if (number != fd && !is_internal(number)) visit(number);
            return true;
        });
    }
    sys::call(SYS_close, fd);
    return static_cast<int>(result);
}

}  // namespace

std::string_view read_file(const char* path, std::span<char> buffer) {
    const DescriptorCreation creation;
    const long fd = sys::call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return {};
    const long length = sys::call(SYS_read, fd, buffer.data(), buffer.size());
    sys::call(SYS_close, fd);
    return {buffer.data(), static_cast<std::size_t>(std::max(length, 0L))};
}

std::optional<std::size_t> read_number(const char* path) {
    char buffer[24];
    const std::string_view text = read_file(path, buffer);
    std::size_t number = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
    return error == std::errc{} ? std::optional(number) : std::nullopt;
}

std::optional<std::uint64_t> number_after(std::string_view& text, std::string_view key, int base) {
    const std::size_t at = text.find(key);
    if (at == std::string_view::npos) return {};
    text.remove_prefix(std::min(text.find_first_not_of(' ', at + key.size()), text.size()));
    std::uint64_t number = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base);
    return error == std::errc{} ? std::optional(number) : std::nullopt;
}

int for_each_line_of(int fd, const std::function<void(std::string_view)>& visit) try {
    constexpr std::size_t room = 4096;  // too much for a program thread's stack
    const std::unique_ptr<char[]> buffer(new char[room]);
    long length = 0;
    for (std::size_t kept = 0;
         (length = sys::call(SYS_read, fd, buffer.get() + kept, room - kept)) > 0;) {
        std::string_view text(buffer.get(), kept + length);
        for (std::size_t end = 0; (end = text.find('\n')) != std::string_view::npos;
             text.remove_prefix(end + 1)) {
            visit(text.substr(0, end));
        }
        kept = text.size();
        std::memmove(buffer.get(), text.data(), kept);
    }
    return static_cast<int>(length);
} catch (const std::bad_alloc&) {
    return -ENOMEM;
}

int for_each_line(const char* path, const std::function<void(std::string_view)>& visit) {
    const DescriptorCreation creation;
    const int fd = sys::call_int(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return fd;
    const int result = for_each_line_of(fd, visit);
    sys::call(SYS_close, fd);
    return result;
}

std::size_t count_lines(const char* path) {
    Fd file;
    file.open([path] { return sys::call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC); });
    std::size_t lines = 0;
    char buffer[4096];
    for (long length = 0; (length = sys::call(SYS_read, file.get(), +buffer, sizeof buffer)) > 0;)
        lines += std::count(buffer, buffer + length, '\n');
    return lines;
}

int end_of_programs_descriptors(int least) {
    int end = least;
    const int result = for_each_descriptor(least, [&end](int fd) { end = std::max(end, fd + 1); });
    return result < 0 ? result : end;
}

std::vector<int> programs_descriptors() {
    std::vector<int> all;
    for_each_descriptor(0, [&all](int fd) { all.push_back(fd); });
    return all;
}

}  // namespace rs::guest
