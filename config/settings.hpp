// What the rule table, the tunable files and the environment add up to for one program.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/condition.hpp"

namespace rs::config {

enum class Handshake : std::uint8_t { automatic, native };
enum class LogLevel : std::uint8_t { warning, info, debug };

// How the sockets that one rule matches are treated.
struct Policy {
    Handshake handshake = Handshake::automatic;
    bool via_shm = true;
    bool via_rdma = true;
    bool via_given = false;  // `via` was set by a rule, variable or flag
    bool require = false;
    std::optional<std::uint32_t> promote_after;  // calls; unset means each lane's default
    // If not 0, the rule depends on port= or peer=, and this stands in for it, for sockets of that
    // domain. It allows all that one of those rules does, and never the native handshake.
    int undecided = 0;

    [[nodiscard]] bool is_native() const { return handshake == Handshake::native; }
    [[nodiscard]] bool excludes() const { return !via_shm && !via_rdma; }
};

// rdma-core's tunables. Unset ones leave the choice to the lane.
struct Tunables {
    std::optional<std::uint32_t> receive_bytes;  // mem_default
    std::optional<std::uint32_t> send_bytes;     // wmem_default
    std::uint16_t sq_size = 384;
    std::uint16_t rq_size = 384;
    std::uint16_t inline_size = 64;
    std::uint16_t iomap_size = 0;
    std::optional<std::uint32_t> polling_time_us;
    bool fork_mode = false;  // RDMAV_FORK_SAFE
};

// A rule that names this program, with the variables applied. Unset columns match anything.
struct Match {
    std::optional<int> domain;
    std::optional<int> type;
    std::optional<int> protocol;
    Condition condition;
    Policy policy;

    // Whether the columns fit a TCP, UDP or AF_IB socket. No condition holds for AF_IB.
    [[nodiscard]] bool fits(int socket_domain, int socket_type) const;
};

// What a Unix socket's name leaves for it.
inline constexpr std::size_t longest_rendezvous_dir = 83;

struct Settings {
    std::vector<Match> matches;
    Policy defaults;  // the variables alone, for sockets that bypass the rules (the r* calls)
    Policy undecided[2][2];  // by whether it is IPv6, and whether for datagrams
    Tunables tunables;
    std::string rendezvous_dir;
    LogLevel log_level = LogLevel::warning;
    std::string log_file;
    bool print_stats = false;
    int stats_pid = 0;  // the process that prints a summary even if it had no socket
    std::vector<std::string> warnings;

    // The policy for a socket() call. Null if no rule matches, or it is not TCP, UDP or AF_IB.
    [[nodiscard]] const Policy* policy_for(int domain, int type, int protocol) const;
    // In place of an undecided one, once the ends are known. Null if no rule matches.
    [[nodiscard]] const Policy* policy_between(int domain, int type, const Ends& ends) const;
};

// Reads the files and `environment`. `program` is argv[0], and `arguments` the rest. Bad input
// becomes a warning. Uses raw system calls only, so it may run inside a hook or an allocator.
Settings load(const char* program, const char* const* environment,
              const char* const* arguments = nullptr);

}  // namespace rs::config
