// Reading the kernel's files, with a descriptor that is gone before the program could meet it.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

namespace rs::guest {

// As much as fits. Empty if it cannot be read.
std::string_view read_file(const char* path, std::span<char> buffer);
std::optional<std::size_t> read_number(const char* path);
// 0 if it cannot be read.
std::size_t count_lines(const char* path);
// One more than the highest descriptor that is not ours, and at least `least`. -errno if unknown.
int end_of_programs_descriptors(int least);

}  // namespace rs::guest
