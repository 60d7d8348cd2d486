#include "core/stream/notice.hpp"

#include <netinet/in.h>

#include <algorithm>

#include "core/base/sys.hpp"

namespace rs::stream::notice {
namespace {

using status::Reason;

struct Flag {
    int option;
    unsigned shown_at;  // in struct inet_diag_sockopt, on a little-endian machine
};

constexpr int recverr_rfc4884 = 26;  // older headers lack it
constexpr Flag flags[] = {{IP_MULTICAST_ALL, 6}, {IP_MULTICAST_LOOP, 4}, {recverr_rfc4884, 9}};

// The flags of a new socket, which are code 0.
constexpr unsigned usual_in(int domain) {
    return domain == AF_INET6 ? 0b010 : 0b011;
}

// By code. The last stands for every other refusal.
constexpr Reason told[] = {Reason::none,          Reason::stdio,          Reason::exec,
                           Reason::socket_option, Reason::no_rdma_device, Reason::shared_by_fork,
                           Reason::switched_off,  Reason::peer_declined};

constexpr Reason untold[] = {
    Reason::below_threshold, Reason::shut_down,      Reason::requested,       Reason::peer_silent,
    Reason::peer_version,    Reason::peer_untrusted, Reason::peer_misbehaved, Reason::peer_remote,
    Reason::peer_declined,   Reason::rdma_refused,   Reason::rdma_timeout,    Reason::lane_failed,
    Reason::peer_unproved,   Reason::rendezvous_dir,
    Reason::seccomp,  // a filter could punish the calls
};

// With shared memory allowed, these mean that the peer is too far away to read a notice.
constexpr Reason of_rdma[] = {Reason::no_rdma_library, Reason::no_rdma_device,
                              Reason::iwarp_not_asked, Reason::no_pinned_memory};

}  // namespace

std::uint8_t code_of(Reason reason, bool via_shm) {
    if (via_shm && std::ranges::count(of_rdma, reason) != 0) return 0;
    if (std::ranges::count(untold, own_reason(reason)) != 0) return 0;
    return std::find(std::begin(told), std::end(told) - 1, reason) - std::begin(told);
}

Reason declined_with(std::uint8_t code) {
    const Reason reason = told[code];
    return reason == Reason::none || reason == Reason::peer_declined
               ? reason
               : status::declined_by_peer(static_cast<unsigned>(reason));
}

void post(int fd, std::uint8_t code, std::uint8_t changed) {
    int domain = 0;
    sys::get_option(fd, SOL_SOCKET, SO_DOMAIN, domain);
    const unsigned values = usual_in(domain) ^ code;
    for (unsigned bit = 0; bit < std::size(flags); ++bit) {
        if ((changed >> bit & 1) != 0)
            sys::set_option(fd, IPPROTO_IP, flags[bit].option, values >> bit & 1);
    }
}

std::uint8_t code_in(std::uint16_t options, int domain) {
    std::uint8_t code = 0;
    for (unsigned bit = 0; bit < std::size(flags); ++bit)
        code |= (options >> flags[bit].shown_at & 1) << bit;
    return code ^ usual_in(domain);
}

}  // namespace rs::stream::notice
