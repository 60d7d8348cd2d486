// One end of a checked connection, which a director steers through hand-overs. The process that
// holds the socket changes, so all that must last is in a ledger in shared memory.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>

namespace rs::test {

// clang-format off
#define RSTEST_OCCASIONS(X) \
    X(nothing) X(request) X(seteuid) X(out_of_descriptors) X(smaller_buffer) X(low_water) \
    X(system) X(fork_and_exec_other) X(vfork_and_exec_other) X(failed_exec) X(fork_idle_child) \
    X(child_takes_over) X(child_after_close) X(child_after_exit) X(child_after_stop) \
    X(child_after_kill) X(elder_child) X(elder_child_after_stop) X(elder_child_after_kill) \
    X(fdopen) X(seccomp) X(exec) X(spawn) X(fork_and_exec) X(pass) \
    X(shut_write) X(shut_read) X(shut_both) X(close) X(exit) X(exec_and_close)
// clang-format on

// An elder child is forked before the connection has a lane.
enum class Occasion : std::uint8_t {
#define RSTEST_ENUM(name) name,
    RSTEST_OCCASIONS(RSTEST_ENUM)
};
inline constexpr const char* occasion_names[] = {
#define RSTEST_NAME(name) #name,
    RSTEST_OCCASIONS(RSTEST_NAME)};

constexpr bool between(Occasion occasion, Occasion first, Occasion last) {
    return occasion >= first && occasion <= last;
}
constexpr bool closes(Occasion occasion) {
    return occasion >= Occasion::close;
}
constexpr bool needs_elder(Occasion occasion) {
    return between(occasion, Occasion::elder_child, Occasion::elder_child_after_kill);
}
// Whether the next reads are made by someone who cannot see the lane.
constexpr bool goes_blind(Occasion occasion) {
    return between(occasion, Occasion::fdopen, Occasion::pass) || needs_elder(occasion);
}

struct Ledger {
    static constexpr long open = 1;

    // The director's.
    std::atomic<std::uint64_t> send_limit;
    std::atomic<bool> reading;
    std::atomic<bool> finishing;  // shut down writing at the limit
    bool by_epoll;
    std::atomic<bool> with_signals;
    bool small_buffers;
    bool has_elder;
    std::uint64_t seed;

    // The end's.
    std::atomic<pid_t> holder;
    std::atomic<std::uint64_t> sent;
    std::atomic<std::uint64_t> received;
    std::atomic<std::uint64_t> arrived;  // read or readable, at the last `count`
    std::atomic<std::uint64_t> lane_bytes;
    std::atomic<long> ending{open};  // what ended the reads: 0 or -errno
    std::atomic<long> send_error;
    std::atomic<bool> write_is_shut;
    std::atomic<bool> read_is_shut;
};

// Each is answered with one byte, by whoever then holds the socket, unless it ends the process.
struct Command {
    enum class Kind : std::uint8_t { look, count, lead, follow, fill, settle, occasion };
    Kind kind = Kind::look;
    Occasion occasion = Occasion::nothing;
};

// Obeys the commands on `control`. `ledger` is a memfd. With `answers`, it first answers one that
// an earlier holder took. A negative `socket` is the channel on which it will be passed.
[[noreturn]] void serve_end(int socket, int control, int ledger, bool answers);

}  // namespace rs::test
