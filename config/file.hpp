// The files of the configuration directory, read with raw system calls.
#pragma once

#include <cstddef>
#include <string>

namespace rs::config {

inline constexpr std::size_t largest_file = 1 << 20;

struct File {
    enum class State { absent, read, refused };

    State state = State::absent;
    std::string text;  // normalised; or, if refused, why
};

// Never blocks, whatever `path` names.
File read_file(const std::string& path);

// As much as the kernel reads of a "#!" line. Empty unless it is a regular, executable file.
std::string start_of_executable(const std::string& path);

bool exists(const std::string& path);

}  // namespace rs::config
