// What every black-box test needs: the run's settings, descriptors, and bounded waits.
// Helpers in this directory throw when they fail, so they work in any thread or child process.
#pragma once

#include <cerrno>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <utility>

namespace rs::test {

// How long a helper waits for something that must happen. Only a failing test waits this long.
inline constexpr int patience_ms = 20'000;
// How long a helper watches for something that must not happen.
inline constexpr int glance_ms = 50;

// RSTEST_PATH: "kernel" (the default), "shm", "rc", "iwarp" or "ud".
std::string expected_path();
bool lane_expected();
// RSTEST_ADDRESS and RSTEST_ADDRESS6: addresses of this host. Loopback by default.
std::string host4();
std::string host6();
// A number from the environment.
std::uint64_t setting(const char* name, std::uint64_t otherwise);

// Starts this case again with "NAME=value" set and "NAME" unset, unless that is so already.
void restart_with(std::initializer_list<const char*> changes);
[[noreturn]] void skip(const std::string& why);
void skip_unless_root();
void skip_unless_lane();

[[noreturn]] void fail(const std::string& what);
void expect(bool condition, const char* what);
// A call's result, or -errno.
inline long result(long value) {
    return value < 0 ? -errno : value;
}
// A call's result. Throws if it failed.
int must(long value, const char* what);
// What a non-blocking send or receive moved: 0 for EAGAIN. Any other error throws.
inline std::size_t moved(long count) {
    return result(count) == -EAGAIN ? 0 : must(count, "a transfer");
}

// Makes a system call that the library cannot see, as a Go program does.
long unseen_call(long number, long a = 0, long b = 0, long c = 0, long d = 0, long e = 0);
template <typename T>
long word(T* pointer) {
    return reinterpret_cast<long>(pointer);
}

std::int64_t now_ms();
void sleep_ms(int ms);
// Whether `condition` comes true within patience_ms.
bool eventually(const std::function<bool()>& condition);

class Fd {
public:
    Fd() = default;
    explicit Fd(int fd) : fd_(fd) {}
    Fd(Fd&& other) noexcept : fd_(other.release()) {}
    Fd& operator=(Fd&& other) noexcept;
    ~Fd() { close(); }

    operator int() const { return fd_; }
    int release() { return std::exchange(fd_, -1); }
    // Returns 0 or -errno.
    long close();

private:
    int fd_ = -1;
};

struct Pipe {
    Pipe();
    Fd out;  // read from this end
    Fd in;
};

// An unnamed file that holds `content`, positioned at its start.
Fd file_with(std::string_view content);
std::string read_file(const std::string& path);

// The same sequence for the same seed, on every platform (splitmix64).
class Random {
public:
    explicit Random(std::uint64_t seed) : state_(seed) {}
    std::uint64_t next();
    std::size_t below(std::size_t limit) { return next() % limit; }
    bool one_in(std::size_t n) { return below(n) == 0; }
    // From 1 to 2^bits, with each order of magnitude as likely as the next.
    std::size_t size(unsigned bits) { return 1 + below(std::size_t{1} << below(bits + 1)); }

private:
    std::uint64_t state_;
};

}  // namespace rs::test
