// How a socket that stays on the kernel tells a peer on the same host why.
//
// Under stdio or another program the library sees none of its calls, and has no thread to answer
// with. So it flips three IP options that mean nothing to TCP, and that sock_diag shows to anyone.
// They need no descriptor, and go where the socket goes.
#pragma once

#include <cstdint>

#include "core/status/reason.hpp"

namespace rs::stream::notice {

// 0 if there is nothing to tell: the reason is the peer's doing, or is no refusal.
std::uint8_t code_of(status::Reason reason, bool via_shm);
// The peer's side of it. Reason::none for 0.
status::Reason declined_with(std::uint8_t code);

// `changed` has the bits that may differ from the socket's.
void post(int fd, std::uint8_t code, std::uint8_t changed);
// From the 16 bits of INET_DIAG_SOCKOPT, on a socket of that domain.
std::uint8_t code_in(std::uint16_t options, int domain);

}  // namespace rs::stream::notice
