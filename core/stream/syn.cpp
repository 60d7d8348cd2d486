#include "core/stream/syn.hpp"

#include <boost/endian/conversion.hpp>
#include <cstring>

#include "core/base/sys.hpp"
#include "core/base/tcp.hpp"

namespace rs::stream {
namespace {

std::uint32_t milliseconds(base::Time time) {
    return std::chrono::duration_cast<std::chrono::milliseconds>(time.time_since_epoch()).count();
}

// `headers` are IP's and TCP's, and nothing else.
[[gnu::hot]] std::optional<std::uint32_t> timestamp_in(std::span<const std::uint8_t> headers) {
    constexpr std::size_t least = 20;  // of either
    constexpr std::uint8_t padding = 1;
    constexpr std::uint8_t timestamps = 8;
    if (headers.size() < 2 * least) return {};
    const std::size_t tcp = headers[0] >> 4 == 6 ? 40 : (headers[0] & 15U) * 4;
    if (headers.size() < tcp + least || tcp + (headers[tcp + 12] >> 4U) * 4UL != headers.size())
        return {};
    for (std::size_t at = tcp + least; at + 10 <= headers.size();) {
        if (headers[at] == timestamps) return boost::endian::load_big_u32(&headers[at + 2]);
        at += headers[at] <= padding ? 1 : std::max<std::size_t>(headers[at + 1], 2);
    }
    return {};
}

}  // namespace

void Syn::ask_to_save(int fd) {
    int saves = 1;
    sys::get_option(fd, IPPROTO_TCP, TCP_SAVE_SYN, saves);
    if (saves == 0) hidden_ = sys::set_option(fd, IPPROTO_TCP, TCP_SAVE_SYN, 1) == 0;
}

[[gnu::hot]] void Syn::fetch(int fd, Copy& copy) {
    if (known_ != Known::not_yet) return;
    std::uint8_t bytes[256];
    socklen_t length = sizeof bytes;
    // The copy first, so that a shortage of memory leaves the SYN with the kernel.
    try {
        if (!hidden_) copy.reserve(sizeof bytes);
    } catch (const std::bad_alloc&) {
        return;
    }
    if (sys::call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_SAVED_SYN, +bytes, &length) < 0) length = 0;
    if (!hidden_) copy.assign(bytes, bytes + length);
    const std::span<const std::uint8_t> headers(bytes, length);
    std::optional<std::uint32_t> timestamp = timestamp_in(headers);
    // TCP_SAVE_SYN 2 adds the link's header.
    constexpr std::size_t ethernet = 14;
    if (!timestamp && length > ethernet) timestamp = timestamp_in(headers.subspan(ethernet));
    time_ = timestamp.value_or(0);
    known_ = timestamp ? Known::stamp : Known::never;
}

std::optional<int> Syn::get_option(int name, void* value, socklen_t* length, Copy& copy) const {
    if (length == nullptr || static_cast<int>(*length) < 0 || (value == nullptr && *length != 0))
        return {};
    if (hidden_) {
        *length = name == TCP_SAVE_SYN ? std::min<socklen_t>(*length, sizeof(int)) : 0;
        if (*length != 0) std::memset(value, 0, *length);
        return 0;
    }
    if (name == TCP_SAVE_SYN || copy.empty()) return {};
    if (std::exchange(*length, copy.size()) < copy.size()) return -EINVAL;
    std::ranges::copy(std::exchange(copy, {}), static_cast<std::uint8_t*>(value));
    return 0;
}

[[gnu::hot]] void Syn::connected(base::Time began) {
    if (std::exchange(known_, Known::connect_time) != Known::connect_time)
        time_ = milliseconds(began);
    took_ = std::min(milliseconds(base::now()) - time_, 0xffffU);
}

// A client's socket has a clock that counts milliseconds as ours does, from an offset of its own.
SynStamp Syn::stamp(int fd) const {
    if (known_ == Known::stamp) return {time_, 0};
    // Each clock is rounded, and Linux 6.7 and later keep the lowest bit for themselves.
    constexpr std::uint32_t slack = 2;
    constexpr std::uint32_t first_retransmission = 200;
    std::uint32_t clock = 0;
    const std::uint32_t before = milliseconds(base::now());
    if (known_ != Known::connect_time || took_ == 0xffff ||
        sys::get_option(fd, IPPROTO_TCP, TCP_TIMESTAMP, clock) < 0) {
        return {};
    }
    const std::uint32_t after = milliseconds(base::now());
    const std::uint32_t age = after - time_;
    tcp_info info{};
    if (age >= first_retransmission) sys::get_option(fd, IPPROTO_TCP, TCP_INFO, info);
    // The SYN that arrived may be a later one.
    const std::uint32_t span = info.tcpi_total_retrans != 0 ? age : took_ + after - before;
    return {clock - age - slack, span + 2 * slack};
}

}  // namespace rs::stream
