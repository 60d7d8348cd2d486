// What stands before a datagram's payload.
// docs/developer/protocol-rdma.md has the layouts.
//
// Each parser takes the start of a packet, and returns nothing if it is malformed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/base/address.hpp"

namespace rs::ud {

using Bytes = std::span<const std::byte>;

inline constexpr std::size_t max_header_size = 28;

struct Encoded {
    std::array<std::byte, max_header_size> data{};
    std::size_t size = 0;

    [[nodiscard]] Bytes bytes() const { return {data.data(), size}; }
};

// native: our extension. A UD message that names a size is a trial of the path, and a UDP packet
// that does says that the trial has come. Our other UDP packets say `offered`, and so does
// the first datagram by UD after one of them.
enum class Trial : std::uint8_t { none, offered, small, full };

// native: on every UDP packet.
struct UdpHeader {
    // Queue pair 0 carries only subnet management, so we use it for "I have none".
    static constexpr std::uint32_t no_queue_pair = 0;
    // rdma-core truncates a packet, header included, to this.
    static constexpr std::size_t max_packet = 2048;

    static constexpr std::size_t size_for(int family) { return family == AF_INET ? 16 : 28; }
    // `family` is that of the packet's source.
    static std::optional<UdpHeader> parse(Bytes packet, int family);
    [[nodiscard]] Encoded encode(const base::Address& sender) const;

    bool control = false;
    std::uint32_t queue_pair = no_queue_pair;
    Trial trial = Trial::none;
};

// native: on every UD message.
struct SourceHeader {
    static constexpr std::size_t size_for(int family) { return family == AF_INET ? 8 : 24; }
    static std::optional<SourceHeader> parse(Bytes message);
    [[nodiscard]] Encoded encode() const;

    base::Address source;
    std::size_t size = 0;  // set by parse: an IPv6 header may hold a v4-mapped address
    Trial trial = Trial::none;
};

// auto: the version of the three formats below. Two releases that differ in it stay on UDP.
inline constexpr std::uint8_t lease_version = 4;

// auto: on every UD message.
struct LeaseHeader {
    enum class Kind : std::uint8_t {
        // From the lease's holder.
        data,
        trial,    // padded to a size that the holder wants to use
        leaving,  // it is about to go, so this is the last chance to recall
        resent,   // `count` datagrams from `sequence` on have gone again by UDP
        fence,    // it has a datagram for UDP, which is to follow those before `sequence`
        cleared,  // as `resent`, in answer to `clear`
        // From the granter. The last three end the lease.
        passed,  // a trial of `count` bytes has come
        clear,   // the answer to a fence: first resend the last `count`, from `sequence` on
        kept,    // it has stopped waiting for the answer to a recall
        revoke,
        recall,     // resend from `sequence` on, but none that would then follow a later one
        surrender,  // resend them all: another process is to read them
    };
    static constexpr std::size_t size = 16;
    static constexpr std::uint16_t uncounted = 0xffff;

    static std::optional<LeaseHeader> parse(Bytes message);
    [[nodiscard]] Encoded encode() const;
    [[nodiscard]] std::uint32_t end() const { return sequence + count; }

    Kind kind = Kind::data;
    // In data: how many datagrams went to this destination through the kernel since the last UD
    // message.
    std::uint16_t count = 0;
    std::uint64_t ticket = 0;
    std::uint32_t sequence = 0;  // counts the ticket's data, and wraps
};

// auto: the private data of a request to the CM's datagram service.
struct LeaseRequest {
    static std::optional<LeaseRequest> parse(Bytes data);
    [[nodiscard]] Encoded encode() const;

    std::uint8_t version = lease_version;
    std::uint16_t source_port = 0;
    // 0 until the peer has answered once: a plain one should cost us no queue pair.
    std::uint32_t queue_pair = 0;
    std::uint16_t target_port = 0;  // two ports can share a service: see service_address()
};

// auto: the private data of the answer.
struct LeaseReply {
    enum class Verdict : std::uint8_t { granted, not_yet, unavailable, wrong_version };

    // Any reply of another version reads as wrong_version.
    static std::optional<LeaseReply> parse(Bytes data);
    [[nodiscard]] Encoded encode() const;

    Verdict verdict = Verdict::granted;
    std::uint16_t max_message = 0;  // the size of the granter's receive buffers
    std::uint64_t ticket = 0;
    std::uint16_t buffers = 0;  // how many of those it has
};

}  // namespace rs::ud
