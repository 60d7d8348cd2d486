// The descriptor numbers that stdio uses. It reads and writes them without passing a hook, whatever
// has been put there since the FILE was opened.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace rs::process {

// For statics only.
class StdioNumbers {
public:
    void add(int fd) {
        if (is_tracked(fd)) words_[fd / 64].fetch_or(bit_of(fd));
    }
    void remove(int fd) {
        if (is_tracked(fd)) words_[fd / 64].fetch_and(~bit_of(fd));
    }
    [[nodiscard]] bool contains(int fd) const {
        return fd <= STDERR_FILENO || (is_tracked(fd) && (words_[fd / 64] & bit_of(fd)) != 0);
    }

private:
    static constexpr int limit = 1 << 20;  // the default of fs.nr_open

    static bool is_tracked(int fd) { return fd >= 0 && fd < limit; }
    static std::uint64_t bit_of(int fd) { return 1ULL << fd % 64; }

    std::atomic<std::uint64_t> words_[limit / 64]{};
};

inline constinit StdioNumbers stdio_numbers;

}  // namespace rs::process
