// TCP's names, from the kernel's header. glibc's has a shorter tcp_info, and the two cannot be
// mixed.
#pragma once

#include <linux/tcp.h>

#include <cstdint>

#ifndef TCP_TX_DELAY
#define TCP_TX_DELAY 37
#endif

// The kernel reports these numbers, and only glibc's header names them.
namespace rs::base::tcp_state {

constexpr std::uint8_t established = 1;
constexpr std::uint8_t syn_sent = 2;
constexpr std::uint8_t fin_wait2 = 5;
constexpr std::uint8_t time_wait = 6;
constexpr std::uint8_t closed = 7;
constexpr std::uint8_t close_wait = 8;
constexpr std::uint8_t last_ack = 9;
constexpr std::uint8_t listening = 10;
constexpr std::uint8_t closing = 11;

}  // namespace rs::base::tcp_state
