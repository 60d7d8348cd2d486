// Reading the kernel's files, with a descriptor that is gone before the program could meet it.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

namespace rs::guest {

// As much as fits. Empty if it cannot be read.
std::string_view read_file(const char* path, std::span<char> buffer);
std::optional<std::size_t> read_number(const char* path);
// Calls `visit` for each line of up to 4 KiB, without its end. Returns 0 or -errno.
int for_each_line(const char* path, const std::function<void(std::string_view)>& visit);
// 0 if it cannot be read.
std::size_t count_lines(const char* path);
// One more than the highest descriptor that is not ours, and at least `least`. -errno if unknown.
int end_of_programs_descriptors(int least);

}  // namespace rs::guest
