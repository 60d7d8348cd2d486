// Reading the kernel's files, with a descriptor that is gone before the program could meet it.
#pragma once

#include <dirent.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/base/sys.hpp"

namespace rs::guest {

// As much as fits. Empty if it cannot be read.
std::string_view read_file(const char* path, std::span<char> buffer);
std::optional<std::size_t> read_number(const char* path);
// The number after the first `key` and any spaces. It moves `text` on to that number.
std::optional<std::uint64_t> number_after(std::string_view& text, std::string_view key, int base);
// Calls `visit` for each line of up to 4 KiB, without its end. Returns 0 or -errno.
int for_each_line(const char* path, const std::function<void(std::string_view)>& visit);
int for_each_line_of(int fd, const std::function<void(std::string_view)>& visit);
// 0 if it cannot be read.
std::size_t count_lines(const char* path);
// One more than the highest descriptor that is not ours, and at least `least`. -errno if unknown.
int end_of_programs_descriptors(int least);
// Empty if unknown.
std::vector<int> programs_descriptors();

// Calls visit(entry) from the directory's position on, while that returns true. `room` is the stack
// that it takes. Returns 0 or -errno.
template <std::size_t room, typename Visit>
int for_each_entry(int directory, Visit visit) {
    alignas(dirent64) char buffer[room];
    long length = 0;
    while ((length = sys::call(SYS_getdents64, directory, +buffer, room)) > 0) {
        for (long at = 0; at < length;) {
            const auto& entry = *reinterpret_cast<const dirent64*>(buffer + at);
            if (!visit(entry)) return 0;
            at += entry.d_reclen;
        }
    }
    return static_cast<int>(length);
}

}  // namespace rs::guest
