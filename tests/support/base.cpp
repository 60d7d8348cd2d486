#include "tests/support/base.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <stdexcept>
#include <vector>

#include "core/base/sys.hpp"

namespace rs::test {
namespace {

std::string variable(const char* name, const char* otherwise) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : otherwise;
}

// Returns whether the environment changed.
bool apply(const std::string& change) {
    const std::size_t equals = change.find('=');
    const std::string name = change.substr(0, equals);
    const char* old = std::getenv(name.c_str());
    if (equals == std::string::npos) return old != nullptr && unsetenv(name.c_str()) == 0;
    const std::string value = change.substr(equals + 1);
    return (old == nullptr || value != old) && setenv(name.c_str(), value.c_str(), 1) == 0;
}

}  // namespace

std::string expected_path() {
    return variable("RSTEST_PATH", "kernel");
}

bool lane_expected() {
    return expected_path() != "kernel";
}

std::string host4() {
    return variable("RSTEST_ADDRESS", "127.0.0.1");
}

std::string host6() {
    return variable("RSTEST_ADDRESS6", "::1");
}

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
    const char* value = std::getenv(name);
    return value != nullptr ? std::stoull(value) : otherwise;
}

void restart_with(std::initializer_list<const char*> changes) {
    bool changed = false;
    for (const char* change : changes) changed |= apply(change);
    if (!changed) return;
    std::string line = read_file("/proc/self/cmdline");
    std::vector<char*> arguments;
    for (std::size_t at = 0; at < line.size(); at = line.find('\0', at) + 1) {
        arguments.push_back(&line[at]);
    }
    arguments.push_back(nullptr);
    must(execv("/proc/self/exe", arguments.data()), "execv");
}

void skip(const std::string& why) {
    std::printf("%s\n", why.c_str());
    std::fflush(stdout);
    _exit(77);
}

void skip_unless_root() {
    if (geteuid() != 0) skip("it needs root");
}

void skip_unless_lane() {
    if (!lane_expected()) skip("it is about the library, and this run is the kernel's");
}

void fail(const std::string& what) {
    throw std::runtime_error(what);
}

void expect(bool condition, const char* what) {
    if (!condition) fail(std::string("expected: ") + what);
}

int must(long value, const char* what) {
    if (value < 0) fail(std::string(what) + ": " + std::strerror(errno));
    return static_cast<int>(value);
}

long unseen_call(long number, long a, long b, long c, long d, long e) {
    const long outcome = sys::invoke(number, a, b, c, d, e);
    if (outcome < 0) errno = static_cast<int>(-outcome);
    return std::max(outcome, -1L);
}

std::int64_t now_ms() {
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

void sleep_ms(int ms) {
    timespec left{ms / 1000, ms % 1000 * 1'000'000L};
    while (nanosleep(&left, &left) != 0) continue;
}

bool eventually(const std::function<bool()>& condition) {
    const std::int64_t deadline = now_ms() + patience_ms;
    for (int round = 0; !condition(); ++round) {
        if (now_ms() > deadline) return false;
        sleep_ms(std::min(round, 10));
    }
    return true;
}

Fd& Fd::operator=(Fd&& other) noexcept {
    close();
    fd_ = other.release();
    return *this;
}

long Fd::close() {
    return fd_ < 0 ? 0 : result(::close(release()));
}

Pipe::Pipe() {
    int ends[2];
    must(pipe2(ends, O_CLOEXEC), "pipe2");
    out = Fd(ends[0]);
    in = Fd(ends[1]);
}

Fd file_with(std::string_view content) {
    Fd file(must(memfd_create("test", MFD_CLOEXEC), "memfd_create"));
    expect(pwrite(file, content.data(), content.size(), 0) == std::ssize(content), "a full write");
    return file;
}

std::string read_file(const std::string& path) {
    const Fd file(must(open(path.c_str(), O_RDONLY | O_CLOEXEC), path.c_str()));
    std::string content;
    char piece[4096];
    while (const int got = must(read(file, piece, sizeof piece), "read"))
        content.append(piece, got);
    return content;
}

std::uint64_t Random::next() {
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

}  // namespace rs::test
