#include "tools/fabric/diagnosis.hpp"

#include <algorithm>

namespace rs::fabric {
namespace {

struct Cause {
    std::string_view reason;
    bool is_final;
    const char* remedy;
};

constexpr const char* check_the_fabric =
    "TCP works between these addresses, and RDMA does not. Try rping between them. RoCE needs UDP "
    "port 4791 open in both directions, and no NAT.";

constexpr Cause causes[] = {
    {"no_rdma_library", true,
     "Install rdma-core's libraries there: librdmacm1 and ibverbs-providers, or librdmacm and "
     "libibverbs."},
    {"no_rdma_device", true,
     "Use the addresses of the RDMA interfaces. On that host, rsocket-run --check lists the ports, "
     "and says what is wrong with them."},
    {"no_pinned_memory", true, "Raise ulimit -l there, to 8 MiB or more."},
    {"peer_version", true, "Install the same release on both hosts."},
    {"seccomp", true, "Run it outside the sandbox, or allow the library's system calls."},
    // Any reason that is not listed.
    {"", false, "Run rsocket-run --check on that host, and both ends again with RS_LOG=info."},
    {"lane_failed", false,
     "The hosts meet over RDMA, and then packets are lost. Give both interfaces and every switch "
     "between them the same MTU, and look at the ports' error counters."},
    {"rdma_timeout", false, check_the_fabric},
    {"rdma_refused", false, check_the_fabric},
    {"peer_silent", false, check_the_fabric},
};

// These say nothing about the fabric.
constexpr std::string_view passing[] = {"",          "below_threshold", "searching",
                                        "switching", "paused",          "peer_returned"};

std::size_t rank_of(std::string_view reason) {
    const Cause* found = std::ranges::find(causes, reason, &Cause::reason);
    if (found == std::end(causes)) found = std::ranges::find(causes, "", &Cause::reason);
    return found - std::begin(causes);
}

}  // namespace

void Diagnosis::hear(const std::string& host, const EndState& state) {
    const std::string reason = text_of(state.reason);
    if (std::ranges::count(passing, reason) != 0 || rank_of(reason) >= rank_) return;
    rank_ = rank_of(reason);
    problem_ = "on " + host + ", " + text_of(state.explanation) + " (" + reason + ")";
}

bool Diagnosis::is_final() const {
    return rank_ < std::size(causes) && causes[rank_].is_final;
}

Failure Diagnosis::failure() const {
    return {problem_, rank_ < std::size(causes) ? causes[rank_].remedy : check_the_fabric};
}

}  // namespace rs::fabric
