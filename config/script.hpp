// Scripts that start with "#!". The kernel gives their process the interpreter's name.
#pragma once

#include <string>
#include <vector>

namespace rs::config {

// The program that runs the script at `path`, also through env. Empty if it is no executable
// script.
std::string interpreter_of(const std::string& path);

// The base name of `program`, which is argv[0], and those of the scripts that it interprets.
// `arguments` is the rest of argv, or null. `root` and `working_directory` are as for inspect().
std::vector<std::string> names_of(std::string_view program, const char* const* arguments,
                                  const std::string& root, const std::string& working_directory);

}  // namespace rs::config
