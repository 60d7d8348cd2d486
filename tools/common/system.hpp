// What the tools share: descriptors, small files, directories and text for terminals.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace rs::tools {

class Descriptor {
public:
    explicit Descriptor(int number) : number_(number) {}
    Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
    Descriptor& operator=(Descriptor&&) = delete;
    ~Descriptor() {
        if (number_ >= 0) close(number_);
    }

    [[nodiscard]] int get() const { return number_; }
    explicit operator bool() const { return number_ >= 0; }

private:
    int number_;
};

// Opens a regular file for reading, and nothing else, even if `path` changes meanwhile.
Descriptor open_regular(const std::string& path);

// A socket in the network namespace of the process at `directory`. Only root gets into another.
Descriptor open_socket_beside(const std::string& directory, int domain, int type, int protocol);

// These are empty on any error: processes and devices come and go.
std::string read_all(const std::string& path);
std::string read_line(const std::string& path);
std::string read_link(const std::string& path);
std::vector<std::string> list_directory(const std::string& path);

// 0 if they are not digits.
std::uint64_t from_hex(std::string_view digits);

// Valid UTF-8: each byte that is not becomes U+FFFD.
std::string as_utf8(std::string_view bytes);
// The same, with control characters written as \xNN.
std::string printable(std::string_view bytes);
// "1.5 MiB".
std::string byte_count(double bytes);

}  // namespace rs::tools
