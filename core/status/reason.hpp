// The paths that a socket's bytes can take, and every reason for taking the kernel's.
#pragma once

#include <cstdint>
#include <iterator>

namespace rs::status {

enum class Path : std::uint8_t { kernel, shm, rc, iwarp, ud };

inline constexpr const char* path_names[] = {"kernel", "shm", "rc", "iwarp", "ud"};

// The names are an interface (JSON, Prometheus, rspreload_info), and so is the order, which the
// status board and the handshakes carry: add at the end.
#define RS_REASONS(X)                                                                          \
    X(none, "")                                                                                \
    X(no_rule, "no rule in preload_config matches this socket")                                \
    X(excluded, "via=none excludes it")                                                        \
    X(listening, "it is a listening socket")                                                   \
    X(below_threshold, "it has not yet carried enough traffic to pay for a lane")              \
    X(searching, "it is looking for its peer")                                                 \
    X(switching, "it has a lane, and switches at the next call")                               \
    X(peer_silent,                                                                             \
      "the peer did not answer: it has no library, is not yet busy, or is on another "         \
      "host and cannot use RDMA")                                                              \
    X(peer_version, "the peer runs a release with another lane version")                       \
    X(peer_untrusted, "the process that answered is not the other end of the connection")      \
    X(peer_returned, "the peer took the connection back to the kernel")                        \
    X(peer_gone, "the process at the other end of the lane has gone")                          \
    X(peer_misbehaved, "the peer broke the lane's protocol")                                   \
    X(peer_remote, "the peer is on another host, and via does not allow rdma")                 \
    X(no_rdma_library, "rdma-core's libraries are not installed")                              \
    X(no_rdma_device, "no RDMA device serves this address")                                    \
    X(iwarp_not_asked, "the device is iWARP, which is used only with via=shm,rdma or require") \
    X(rdma_refused, "the peer refused the RDMA connection")                                    \
    X(rdma_timeout, "the peer's host did not answer over RDMA")                                \
    X(lane_failed, "the RDMA connection failed")                                               \
    X(no_memory, "memory is short")                                                            \
    X(no_pinned_memory, "the limit on pinned memory (ulimit -l) is too low")                   \
    X(no_descriptors, "the process is short of descriptors")                                   \
    X(no_thread, "the process cannot start a thread")                                          \
    X(unknown_history, "it was inherited across exec or received from another process")        \
    X(shared_by_fork, "more than one process uses it")                                         \
    X(exec, "another program inherits it")                                                     \
    X(passed, "it was passed to another process")                                              \
    X(stdio, "it is used through stdio, or as descriptor 0, 1 or 2")                           \
    X(splice, "it is used with a splice that may block")                                       \
    X(urgent_data, "it carries urgent data")                                                   \
    X(socket_option, "it uses a socket option or flag that only the kernel provides")          \
    X(async_io, "the program uses io_uring or asynchronous I/O")                               \
    X(seccomp, "a seccomp filter might kill the program for a lane's calls")                   \
    X(epoll_hidden, "it is in an epoll set that is nested, polled or shared")                  \
    X(single_thread, "the program made a call that needs it to have a single thread")          \
    X(shut_down, "it has been shut down")                                                      \
    X(requested, "the program asked for it")                                                   \
    X(plain_peer, "the peer connected over plain TCP")                                         \
    X(no_ud, "the device has no datagram queue pairs, or none that is deep enough")            \
    X(multicast, "it uses multicast or broadcast")                                             \
    X(same_host, "the peer is on this host, where datagrams stay on the kernel")               \
    X(rdma_not_allowed, "via does not allow rdma, the only lane for datagrams")                \
    X(lease_lapsed, "its datagram lease was not renewed in time")                              \
    X(not_connected, "it is not connected")                                                    \
    X(rdma_port_taken, "another socket or process listens for RDMA on its port")               \
    X(paused, "its reader fell behind, and the kernel holds the backlog until it moves")       \
    X(uncounted_bytes, "something underneath, such as MPTCP, hides bytes from TCP's counters") \
    X(no_mappings, "the process is short of memory mappings (vm.max_map_count)")               \
    X(other_library, "another library in the process must see its calls, or hides them")       \
    X(peer_declined, "the peer runs the library, and keeps its end on the kernel")             \
    X(switched_off, "rsocket-stat --off has switched the process's lanes off")                 \
    X(peer_unproved, "it could not be proved that the process that answered is the other end") \
    X(rendezvous_dir, "RS_RENDEZVOUS_DIR is missing, read-only, full or littered")             \
    X(no_proc, "the process cannot read /proc, which proves that the peer is the other end")   \
    X(mixed_sizes, "many of its datagrams need UDP, and the two paths would reorder them")

enum class Reason : std::uint8_t {
#define RS_REASON_ENUM(name, text) name,
    RS_REASONS(RS_REASON_ENUM)
#undef RS_REASON_ENUM
};

struct ReasonWords {
    const char* name;
    const char* text;
};

inline constexpr ReasonWords reason_words[] = {
#define RS_REASON_WORDS(name, text) {#name, text},
    RS_REASONS(RS_REASON_WORDS)
#undef RS_REASON_WORDS
};

// A Reason with this bit is the peer's own, for which it declined. It is named peer_declined.
inline constexpr unsigned peers_bit = 0x80;
static_assert(std::size(reason_words) <= peers_bit);

inline constexpr const char* declined_texts[] = {
#define RS_DECLINED_TEXT(name, text) "the peer declined with " #name ": " text,
    RS_REASONS(RS_DECLINED_TEXT)
#undef RS_DECLINED_TEXT
};

// Our reason when the peer has declined. `code` is its Reason as a number, and may be anything.
constexpr Reason declined_by_peer(unsigned code) {
    return code == 0 || code >= std::size(reason_words) ? Reason::peer_declined
                                                        : static_cast<Reason>(code | peers_bit);
}
// What the peer declined with, or none.
constexpr Reason peers_reason(Reason reason) {
    const unsigned code = static_cast<unsigned>(reason) ^ peers_bit;
    return code < std::size(reason_words) ? static_cast<Reason>(code) : Reason::none;
}
// Without the peer's.
constexpr Reason own_reason(Reason reason) {
    return peers_reason(reason) != Reason::none ? Reason::peer_declined : reason;
}
// A later release may have more.
constexpr bool is_known(Reason reason) {
    return static_cast<unsigned>(own_reason(reason)) < std::size(reason_words);
}

constexpr const char* name_of(Path path) {
    return path_names[static_cast<unsigned>(path)];
}
constexpr const char* name_of(Reason reason) {
    return reason_words[static_cast<unsigned>(own_reason(reason))].name;
}
constexpr const char* text_of(Reason reason) {
    const Reason peers = peers_reason(reason);
    return peers != Reason::none ? declined_texts[static_cast<unsigned>(peers)]
                                 : reason_words[static_cast<unsigned>(reason)].text;
}

}  // namespace rs::status
